"""Homes and working folders that hang, or have no locks."""

import json
import signal
import subprocess
import time

import pytest

from lab.cluster import wait_for
from lab.server import Server
from lab.site import Mount

HOME = {"ORCH_HOME": "/run/nfs/orch"}
TALKS = "check_in()\nwhile not os.path.exists('go'): print('line'); time.sleep(0.002)"


@pytest.fixture
def mount(site, tool):
    tool("bindfs")
    return Mount(site, "/run/backing")


def test_a_servers_jobs_run_on_and_requests_fail_while_the_home_hangs(site, mount):
    server = Server(site, env=HOME)
    site.job(TALKS, lease=5)
    job = server.submit()
    site.wait_started()
    mount.hang()
    assert [server.request("GET", path).status_code for path in ("/metrics", "/api/v1/jobs")] == [503, 503]
    commands = [
        site.start("orch", *words.split(), env=HOME)
        for words in ("ls", "status", "cancel", "nodes", "submit -d hostfile job.yaml")
    ]
    assert all("does not answer" in command.finish(255).err for command in commands)
    for pid in site.find("n1", "link"):  # so that it has to log in again
        site.kill(pid)
    time.sleep(6)
    site.go()
    assert server.wait(job)["state"] == "succeeded"
    mount.mend()
    assert wait_for(lambda: '"succeeded"' in site.orch("status", "--json", env=HOME).out)
    server.assert_empty(ignore=["bindfs"])


@pytest.mark.parametrize("when", ["before", "during"])
def test_the_launcher_runs_its_job_and_exits_while_the_home_hangs(site, mount, when):
    site.job(TALKS + "\nsys.exit(3 * last)", node_timeout=5)
    if when == "before":
        mount.hang()
    command = site.submit(env=HOME)
    site.wait_started()
    if when == "during":
        mount.hang()
    command.said("does not answer")
    site.go()
    command.finish(3)
    assert site.cause["ranks"] == [3]
    mount.mend()  # for the launcher's writer, if a write of its was beyond KILL
    site.assert_empty(ignore=["bindfs"])


def test_the_job_outlives_the_process_that_stores_it(site):
    site.job(TALKS)
    command = site.submit()
    site.wait_started()
    (writer,) = set(site.find("head", "orch submit")) - {command.pid}
    site.kill(writer)
    command.said("the process that writes there was killed")
    site.go()
    command.finish(0)
    site.assert_empty()


def test_a_working_folder_that_hangs_is_named_and_is_no_unkillable_process(site, tool):
    tool("bindfs")
    Mount(site, "/run/backing", host="n2").hang()
    site.job("pass", hosts={"n2": {"workdir": "/run/nfs/code"}}, start_timeout=10, grace="1h")
    site.submit().finish(255)
    assert "n2: not ready after 10 s: the folder /run/nfs/code does not answer" in site.cause["message"]
    assert [node["cleanup"] for node in site.report["nodes"]] == ["confirmed"] * 2
    site.assert_empty(ignore=["bindfs"])


def test_without_flock_dead_jobs_are_seen_and_one_server_runs(site, tool):
    source = site.write(
        "noflock.cpp", '#include <errno.h>\nextern "C" int flock(int, int) { errno = ENOLCK; return -1; }'
    )
    subprocess.run([tool("g++"), "-shared", "-fPIC", source, "-o", site.home / "noflock.so"], check=True)
    env = {"LD_PRELOAD": f"{site.home}/noflock.so"}

    def state():
        return json.loads(site.orch("status", "--json", env=env).out)["state"]

    site.job(TALKS)
    command = site.submit(env=env)
    assert command.said("ranks running") and wait_for(lambda: state() == "running")
    command.signal(signal.SIGKILL)
    assert command.finish() and state() == "unknown"
    server = Server(site, env=env)
    job = site.detach(env=env)
    assert "already runs" in site.orch("server", "--listen", "auto", env=env, status=2).err
    server.kill()
    site.orch("cancel", job, env=env)  # which starts a server to adopt it
    assert state() == "cancelled"
    site.orch("server", "--stop", env=env)
    site.assert_empty()
