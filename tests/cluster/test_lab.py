"""The test hosts keep their kills to themselves."""

import subprocess

import pytest

from lab.cluster import wait_for


def test_a_stranger_with_the_pid_of_a_dead_host_is_left_alone(site):
    site.power_off("n2")
    assert wait_for(lambda: not site._is_on("n2"))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        site._init["n2"] = stranger.pid  # as if the pids had wrapped round
        assert site.processes("n2") == {}
        site.kill(stranger.pid)
        with pytest.raises(AssertionError, match="n2 is off"):
            site.shell("n2", "true")
    assert stranger.returncode == 0
