"""The NCCL cases on a real GPU: scripts/test-real-gpu. Each job runs in a PID namespace of its own.

NCCL refuses two ranks on one device only if their host ids are equal too, so each rank is given its own, and they talk
over loopback. There a mismatch may raise an error where NVLink would hang.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from lab import gpu
from lab.cluster import wait_for
from lab.site import PROGRAMS

ONE_DEVICE = {
    "BACKEND": "nccl", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "NCCL_P2P_DISABLE": 1,
    "NCCL_SHM_DISABLE": 1, "NCCL_NVLS_ENABLE": 0,
}  # fmt: skip
CASES = [case for case in (*gpu.BROKEN, *gpu.HEALTHY) if case.real]
ISOLATED = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
# The namespace would end what orch had left, so what is still there is listed first.
SUBMIT = '"$0" -m orch submit hostfile job.yaml --report report.json; sleep 1; cat /proc/[0-9]*/comm > left'


def run(case, folder):
    shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)
    (folder / "hostfile").write_text(f"localhost slots={case.ranks}\n")
    variables = "NCCL_HOSTID=rank$RANK CUDA_VISIBLE_DEVICES=0 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"
    variables += " NODE_RANK=$RANK GROUP_RANK=$RANK GROUP_WORLD_SIZE=$WORLD_SIZE"
    job = {"command": f"{variables} exec {sys.executable} {case.command}", "env": ONE_DEVICE | case.env}
    (folder / "job.yaml").write_text(json.dumps(job | {"grace": 5, "timeout": 360}))
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    subprocess.run(
        [*ISOLATED, "sh", "-c", SUBMIT, sys.executable],
        cwd=folder,
        env=env | {"ORCH_HOME": str(folder / "home")},
        check=False,
    )
    assert set((folder / "left").read_text().split()) <= {"sh", "cat"}
    return json.loads((folder / "report.json").read_text())


@pytest.mark.timeout(400)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, tmp_path):
    replace(case, words=case.words.replace("n2", "localhost")).check(run(case, tmp_path))


def test_a_kill_frees_the_gpus_memory(tmp_path):
    def used():
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query))

    before = used()
    assert run(gpu.BROKEN[0], tmp_path)["exit_code"] == 124
    assert wait_for(lambda: used() <= before + 64, 60, 1), f"{used() - before} MiB are still in use"
