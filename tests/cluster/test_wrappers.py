"""Ranks that are started through other programs."""

import signal
import time

import pytest

from lab.cluster import wait_for

COUNTS = """
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
    helper = subprocess.Popen(["sleep", "600"])
    check_in()
    wait_for()
    print("helper", helper.poll())
"""
WRAPPERS = {
    "timeout": ["timeout", "1h"],
    "nested": ["timeout", "1h", "sh", "-c", '"$@" | cat', "sh", "flock", "-s", ".", "nice"],
    "setsid": ["setsid", "--wait"],
    "unknown": ["perl", "-e", "system @ARGV"],
    "swallowing": ["perl", "-e", "$SIG{USR1} = $SIG{TERM} = sub {}; system @ARGV"],
    "python": ["python", "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"],
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_signals_reach_the_script_once(site, wrapper):
    site.hostfile({"n1": 2})
    site.job(COUNTS)
    site.job(command=[*WRAPPERS[wrapper], "python", "job.py"], grace=60)
    command = site.submit()
    site.wait_started()
    for number in (signal.SIGUSR1, signal.SIGTERM):
        command.signal(number)
        assert wait_for(lambda number=number: command.out.count(f"got {number:d}") >= 2), command.err
        time.sleep(0.5)  # for a second one, if a wrapper were to pass it on
    site.go()
    assert command.finish(143).out.count("got") == 4 and site.report["state"] == "cancelled"
    assert wrapper == "python" or command.out.count("helper None") == 2  # that one dies of TERM, and all then get it
    site.assert_empty()


def test_a_shell_script_with_a_trap_is_the_rank(site):
    site.job(command="trap 'echo saved' USR1; touch started.$RANK; until [ -e go ]; do sleep 0.3 || exit; done")
    command = site.submit()
    site.wait_started()
    command.signal(signal.SIGUSR1)
    assert wait_for(lambda: command.out.count("saved") == 4)
    site.go()
    command.finish(0)


def test_every_worker_of_a_nested_torchrun_gets_the_signal(site):
    site.hostfile({"n1": 2})
    site.job("import torch.distributed as dist\ndist.init_process_group('gloo')\nif True:" + COUNTS)
    site.job(command="torchrun --nproc-per-node 2 job.py", per_node=True, grace=60)
    command = site.submit()
    site.wait_started()
    for number in (signal.SIGUSR1, signal.SIGTERM):
        command.signal(number)
        assert wait_for(lambda number=number: command.out.count(f"got {number:d}") >= 2), command.err
    site.go()
    assert command.finish(143).out.count("got") == 4


def test_a_rank_with_a_parent_death_signal_lives(site):
    assert (
        site.run(command=["setpriv", "--pdeathsig", "KILL", "sh", "-c", "sleep 2; echo lived"]).out.count("lived") == 4
    )
