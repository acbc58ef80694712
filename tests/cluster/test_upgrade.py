"""A new server adopts the running jobs of a released one, whose agents report in an older form."""

import subprocess

import pytest

from lab.server import Server
from lab.site import REPOSITORY

RELEASE = "e43539b"
CODE = """
import torch.distributed as dist
dist.init_process_group("gloo")
other = dist.new_group()
for _ in range(3): dist.barrier(other)
check_in()
wait_for()
if sys.argv[1] == "exception" and last: raise KeyError("k")
dist.barrier(None if last else other)
"""


@pytest.mark.parametrize("kind", ["exception", "deadlock"])
def test_an_adopted_job_still_gets_its_verdict(site, kind):
    archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", RELEASE, "agent", "orchestrator"])
    subprocess.run(["tar", "-x", "-C", site.root], input=archive, check=True)
    site.hostfile({"n1": 1, "n2": 1})
    site.job(CODE, args=[kind])
    server = Server(site, env={"PYTHONPATH": f"{site.root}/agent:{site.root}/orchestrator"})
    job = server.submit(hostfile=(site.home / "hostfile").read_text(), environ={}, folder=str(site.home))
    site.wait_started()
    assert "kill" not in server.report(job)  # so it is the released server
    server.kill()
    del server.env["PYTHONPATH"]
    server.start()
    server.wait(job, ["running"])
    assert server.get(f"/jobs/{job}/stacks").json()["groups"][0]["where"] == "job.py:9"
    site.go()
    cause = server.wait(job)["cause"]
    assert (cause["kind"], cause["ranks"]) == (kind, [1])
    server.assert_empty()
