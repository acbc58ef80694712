"""`orch deepspeed` beside the real one."""

import os

import pytest

from lab.cluster import PATH, wait_for
from lab.marks import thorough_except

VARIABLES = """RANK LOCAL_RANK WORLD_SIZE LOCAL_SIZE CROSS_RANK CROSS_SIZE MASTER_ADDR MASTER_PORT
    CUDA_VISIBLE_DEVICES NCCL_DEBUG
    UCX_TLS MLFLOW_URI FROM_HOME BOTH LIBS NOT_SENT VENV""".split()  # noqa: SIM905
RECORD = """#!/usr/bin/env python3
import json, os, socket, sys
facts = {"argv": sys.orig_argv, "env": dict(os.environ), "cwd": os.getcwd(), "host": socket.gethostname()}
json.dump(facts, open(f"started.{os.environ['RANK']}", "w"))
"""
# Each row costs three imports of DeepSpeed, so each tries several flags.
TABLE = [
    "-H ../hostfile record.py --lr 3e-4 --module -e x",
    "--hostf ../hostfile -i n1:1@n2:0,2 --master_port 29611 --no_local_rank --module record a",
    "--hostfile=../hostfile --exclude n2:1 --no_python --master_addr n1 --ssh_port 22 --no_ssh_check ./record.py",
    "-H ../hostfile --num_nodes 1 --num_gpus 3 --force_multi --launcher PDSH --venv_script venv.sh -q record.py",
    "-H ../hostfile --include n2 --master_addr 127.0.0.1 record.py",
    "-H ../hostfile --no_ssh --node_rank 1 --num_accelerators 2 --master_addr n1 --master_port 29612 record.py",
    "-H missing record.py",
]


def observe(site, launcher, flags):
    env = {"NCCL_DEBUG": "INFO", "UCX_TLS": "tcp", "MLFLOW_URI": "u", "NOT_SENT": "1", "PYTHONPATH": "/mine"}
    site.start(*launcher, *flags.split(), env=env, cwd=site.home / "work").finish(0)
    seen = {}
    for rank, record in site.records("work").items():
        # Without a GPU to detect, DeepSpeed does not send NCCL's variables; orch always does.
        names = [name for name in VARIABLES if name != "NCCL_DEBUG"]
        paths = [path for path in record["env"]["PYTHONPATH"].split(":") if "/orch-0-" not in path]
        argv = record["argv"][1:] if "--no_python" in flags else record["argv"]
        seen[rank] = argv, record["cwd"], record["host"], paths, {name: record["env"].get(name) for name in names}
        assert launcher == ["deepspeed"] or record["env"]["NCCL_DEBUG"] == "INFO"
    site.shell("head", "rm work/started.*")
    return seen


@pytest.mark.parametrize("flags", thorough_except(TABLE[:2], TABLE))
def test_ranks_see_what_they_would_under_deepspeed(site, tool, flags):
    tool("pdsh")
    site.hostfile({"n1": 2, "n2": 3})
    site.write("work/record.py", RECORD, 0o755)
    site.write(".deepspeed_env", "FROM_HOME=1\nBOTH=home\n")
    site.write("work/.deepspeed_env", "BOTH=here\nLIBS=/opt/x:$HOME\n")
    site.write("venv.sh", "export VENV=1 BOTH=venv")
    theirs = observe(site, ["deepspeed"], flags)
    ours = observe(site, ["orch", "deepspeed"], flags)
    assert theirs and ours.keys() == theirs.keys()
    for rank in theirs:
        assert ours[rank][:-1] == theirs[rank][:-1]
        assert ours[rank][-1] == theirs[rank][-1]


def test_none_of_deepspeeds_defects(site):
    awkward = ["a b", "", "it's", "$HOME", "*", "x;y", "%n", "--num", "--", "--orch-set", os.fsdecode(b"\xff")]
    site.hostfile({"n1": 1, "n2": 1})
    site.job("check_in(cores=sorted(os.sched_getaffinity(0)))\nprint('to the file')\nwait_for()")
    site.write("renamed", "TOKEN=s3cret\n")
    core = min(os.sched_getaffinity(0))
    flags = ["--bind_cores_to_rank", "--bind_core_list", core, "--enable_each_rank_log", "logs", "--save_pid"]
    command = site.start(
        "orch", "deepspeed", "-H", "hostfile", *flags, "job.py", *awkward, env={"DS_ENV_FILE": "renamed"}
    )
    site.wait_started()
    assert not [entry for entry in site.processes().values() if "s3cret" in entry[2]]
    pid_file = site.path("head", f"/tmp/{command.out.split()[-1]}.deepspeed")
    assert pid_file.read_text() == command.out.split()[-1]
    site.go()
    command.finish(0)
    for record in site.records().values():
        assert record["argv"] == ["--local_rank=0", *awkward] and record["env"]["TOKEN"] == "s3cret"
        assert (record["cores"], record["env"]["OMP_NUM_THREADS"]) == ([core], "1")
    assert [path.read_text() for path in site.home.glob("logs/*_rank?.log")] == ["to the file\n"] * 2
    assert not pid_file.exists()


def test_orchs_own_settings_and_pdsh_ssh_arguments(make_site):
    site = make_site(2, sshd={"n1": ["Port=2222"], "n2": ["Port=2222"]})
    site.job("sys.exit(attempt < 2)")
    flags = ["--orch-set", "restart.max=1", "--orch-report", "report.json"]
    site.orch(
        "deepspeed", "-H", "hostfile", *flags, "job.py", env={"PDSH_SSH_ARGS_APPEND": "-p 2222 -o LogLevel=ERROR"}
    )
    assert site.report["attempts"] == 2


def test_the_submitters_device_list_is_used_without_a_hostfile(site):
    site.job("check_in()")
    site.orch("deepspeed", "job.py", env={"CUDA_VISIBLE_DEVICES": "GPU-a,MIG-b"})
    assert [record["env"]["CUDA_VISIBLE_DEVICES"] for record in site.records().values()] == ["GPU-a,MIG-b"] * 2


@pytest.mark.parametrize("flags", [["--launcher", "openmpi"], ["--autotuning", "tune"]])
def test_other_launchers_go_to_the_real_deepspeed_past_the_shim(site, flags):
    site.write("bin/deepspeed", '#!/bin/sh\necho real "$@"; exit 9\n', 0o755)
    env = {"PATH": f"{site.orch('shim').out.strip()}:{site.home}/bin:{PATH}"}
    assert site.start("deepspeed", *flags, "x.py", env=env).finish(9).out == f"real {' '.join(flags)} x.py\n"


def test_the_python_entry_point_honours_export_envs(site):
    site.job("check_in()\nsys.exit(int(sys.argv[-1]))")
    site.write("caller.py", """
        import signal
        import deepspeed.launcher.runner
        from orch.deepspeed import main
        deepspeed.launcher.runner.EXPORT_ENVS.append("WANDB")
        main(["-H", "hostfile", "job.py", "0"])
        print("returned", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
        main(["-H", "hostfile", "job.py", "6"])
    """)  # fmt: skip
    command = site.start("python", "caller.py", env={"WANDB_API_KEY": "k"}).finish(6)
    assert "returned True" in command.out and "Traceback" not in command.err
    assert {record["env"]["WANDB_API_KEY"] for record in site.records().values()} == {"k"}
    assert wait_for(lambda: not site.left())
