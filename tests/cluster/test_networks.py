"""Links that are slow, and a head that has none."""

import os
import time

import pytest

from lab.marks import thorough


@pytest.mark.parametrize("transport", [thorough("asyncssh"), "openssh"])
def test_code_is_shipped_over_a_slow_link(make_site, transport):
    site = make_site(3)
    site.write(".bashrc", "export XDG_CACHE_HOME=/run/cache XDG_DATA_HOME=/run/data")
    site.write("project/job.sh", "wc -c weights").with_name("weights").write_bytes(os.urandom(600_000))
    site.throttle("head", "1500kbit")
    command = site.run(command="sh job.sh", workdir="project", sync=True, node_timeout=5, ssh={"transport": transport})
    assert command.out.count("600000 weights") == 6


def test_a_burst_of_output_over_a_slow_link_is_late_but_whole(site):
    site.throttle("n2", "600kbit")
    command = site.run("for n in range(12_000 * last): print(f'{n:099}')", node_timeout=5, grace=1)
    assert [int(line.split()[-1]) for line in command.out.splitlines()] == list(range(12_000))
    assert [node["cleanup"] for node in site.report["nodes"]] == ["confirmed"] * 2


def test_ranks_that_wait_for_a_slow_link_have_not_stalled(site):
    site.hostfile({"n1": 8})
    site.throttle("n1", "300kbit")
    site.job(
        "check_in()\nwhile not os.path.exists('go'): os.write(1, (b'x' * 99 + b'\\n') * 2000)", hang={"kill_after": 3}
    )
    command = site.submit()
    site.wait_started()
    time.sleep(12)
    site.throttle("n1")
    site.go()
    command.finish(0)


def test_a_failure_is_heard_through_a_flood_on_a_slow_link(site):
    site.throttle("n2", "600kbit")
    site.job(
        "check_in()\nwhile not os.path.exists('go'): print('x' * 999 * (rank == 2))\nsys.exit(7 * last)", node_timeout=5
    )
    command = site.submit()
    site.wait_started()
    site.go()
    command.said("rank 3 on n2 exited with status 7")
    site.throttle("n2")
    command.finish(7)


@pytest.mark.parametrize("hosts", [["n1", "n2"], ["head", "n1", "n2"]])
def test_an_offline_head_says_so_and_marks_nobody(site, tool, hosts):
    tool("nft")
    site.hostfile(dict.fromkeys(hosts, 1))
    site.job("check_in()\nwait_for()", node_timeout=5)
    command = site.submit()
    site.wait_started()
    site.go_offline()
    command.finish(255)
    assert site.cause["message"].startswith("This machine lost contact with all nodes (n[1-2])")
    assert "--detach" in site.cause["next_step"] and "was lost" not in command.err
    assert "bad" not in site.orch("nodes").out
    site.assert_empty()
