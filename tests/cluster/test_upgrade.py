"""The released orch, installed from git: today's opens its store, adopts its jobs and serves its client."""

import json
import time

import pytest

from lab.cluster import wait_for
from lab.install import install
from lab.server import CONTROL, Server
from lab.site import COUNTING, REPOSITORY

RELEASE = "e43539b"
COUNTS = 'signal.signal(signal.SIGUSR1, lambda *_: Path(f"poked.{rank}").touch())' + COUNTING
BREAKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
other = dist.new_group()
for _ in range(3): dist.barrier(other)
Path(f"ready.{sys.argv[1]}.{rank}").touch()
wait_for()
if sys.argv[1] == "exception" and last: raise KeyError("k")
dist.barrier(None if last else other)
"""


@pytest.mark.timeout(500)
def test_an_upgrade_from_the_release(site):
    old = install(site.root / "release", f"git+file://{REPOSITORY}@{RELEASE}")
    assert "No such command" in site.orch("debug", env=old, status=2).err  # so it is the released one
    site.hostfile({"n1": 1, "n2": 1})
    site.job("print('attempt', attempt)\nif last: raise ValueError(attempt)\ntime.sleep(600)", restart={"max": 1})
    site.submit(env=old).finish(1)
    finished = site.report["id"]
    (row,), (released_row,) = (json.loads(site.orch("ls", "--json", env=env).out) for env in (None, old))
    assert row.items() >= released_row.items()
    for words in ("status --json", "logs", "logs --attempt 1 --rank 1"):
        assert site.orch(*words.split()).out == site.orch(*words.split(), env=old).out != ""

    server = Server(site, env=old)
    site.job(COUNTS)
    counting, broken = site.detach(env=old), {}
    for kind in ("exception", "deadlock"):
        site.job(BREAKS, file=f"{kind}.yaml", args=[kind])
        broken[kind] = site.detach(f"{kind}.yaml")  # today's client, whose Python has torch, and the old server
    site.wait_started()
    assert wait_for(lambda: len(list(site.home.glob("ready.*"))) == 4, 120)
    server.kill()
    time.sleep(1)
    del server.env["PATH"]
    server.start()

    remote = old | {"ORCH_SERVER": "http://127.0.0.1:8470", "ORCH_TOKEN": CONTROL}
    for job in (counting, *broken.values()):
        server.wait(job, ["running"])
    assert "at deadlock.py:9" in site.orch("stacks", broken["deadlock"], env=remote).out
    site.orch("signal", counting, "USR1", env=remote)
    assert wait_for(lambda: len(list(site.home.glob("poked.*"))) == 2)
    site.go()
    for kind, job in broken.items():
        cause = server.wait(job)["cause"]
        assert (cause["kind"], cause["ranks"]) == (kind, [1])
    assert json.loads(site.orch("wait", counting, "--json", env=remote).out)["attempts"] == 1
    for rank, env in enumerate((remote, None)):
        *lines, total = site.orch("logs", counting, "--rank", rank, env=env).out.splitlines()
        assert lines == [f"line {number}" for number in range(int(total.split()[1]))]

    site.job("time.sleep(600)")
    for env in (old, remote):
        job = site.detach(env=env)
        site.orch("cancel", job, env=env)
        assert "cancelled" in site.orch("status", job, env=env).out and finished in site.orch("ls", env=env).out
        site.orch("nodes", env=env)
    server.assert_empty()
