"""The agent's pure parts, and its refusal of stale links."""

import signal
import socket

import pytest

from orch_agent.contain.lease import Lease
from orch_agent.launch import environment
from orch_agent.link import window
from orch_agent.link.uplink import Uplink
from orch_agent.loop import Loop
from orch_agent.observe import output
from orch_agent.protocol import messages as m
from orch_agent.protocol import wire


def test_grace_counts_from_the_expiry_and_an_expired_lease_never_revives():
    lease = Lease(0, seconds=10, grace=3)
    lease.renew(echo=4, seconds=10, now=9)
    assert lease.end == 14
    lease.renew(echo=20, seconds=10, now=20)
    assert lease.expired(20)
    lease.stop(20)
    assert lease.kill_at == 17


def test_old_answers_do_not_shorten_a_suspended_launchers_lease():
    lease = Lease(0, seconds=10, grace=3)
    lease.renew(echo=-1, seconds=1000, now=1)
    lease.renew(echo=2, seconds=10, now=500)
    assert lease.end == 1001
    lease.renew(echo=500, seconds=10, now=500.1)
    assert lease.end == 510


def test_any_bytes_keep_an_agent_waiting_but_only_until_its_ranks_start():
    lease = Lease(0, seconds=10, grace=3)
    lease.hear_bytes(9)
    lease.renew(echo=14, seconds=10, now=15)
    lease.hear_bytes(20)
    assert lease.end == 30
    lease.start_ranks()
    lease.hear_bytes(22)
    assert lease.end == 24


def test_output_waits_for_credit_and_is_sent_again_until_it_has_it():
    backlog = output.Backlog()
    for _ in range(20):
        backlog.add(0, m.STDOUT, bytes(window.SMALLEST))
    assert [chunk.seq for chunk in iter(lambda: backlog.take(0), None)] == [1, 2, 3, 4]
    backlog.credit(2, 0.7)
    assert [chunk.seq for chunk in backlog.after(3)] == [4]
    assert [chunk.seq for chunk in iter(lambda: backlog.take(1), None)] == [5, 6]


@pytest.mark.parametrize(
    ("speed", "least", "most"), [(10**4, 0, 4 * 10**4), (10**5, 4 * 10**4, 3 * 10**5), (10**8, 10**6, 2 * 10**6)]
)
def test_the_output_that_is_under_way_follows_the_links_speed(speed, least, most):
    backlog, now, lines = output.Backlog(), 0.0, (b"x" * 99 + b"\n") * 1300
    for _ in range(200):
        backlog.add(0, m.STDOUT, lines)
    for _ in range(12):
        sent = list(iter(lambda now=now: backlog.take(now), None))
        assert all(chunk.data.endswith(b"\n") for chunk in sent)
        for chunk in sent:
            now += len(chunk.data) / speed
            backlog.credit(chunk.seq, now)
    assert least < sum(len(chunk.data) for chunk in sent) < most


@pytest.mark.parametrize(
    ("node", "mode", "expected"),
    [
        ({}, "index", {"CUDA": "1,2"}),
        ({"HIP": "4,5,6,7"}, "index", {"HIP": "5,6", "CUDA": "5,6"}),
        ({"HIP": "4,5,6", "CUDA": "4,5,6"}, "index", {"HIP": "5,6", "CUDA": "5,6"}),
        ({"HIP": "4,5,6"}, "set", {"HIP": "1,2", "CUDA": "1,2"}),
        ({"ROCR": "4,5,6"}, "index", {"ROCR": "4,5,6", "CUDA": "1,2"}),  # HIP counts within what ROCr shows
    ],
)
def test_slots_choose_among_the_nodes_devices(node, mode, expected):
    env = {f"{name}_VISIBLE_DEVICES": value for name, value in node.items()}
    environment.choose_devices(env, [1, 2], mode)
    assert env == {f"{name}_VISIBLE_DEVICES": value for name, value in expected.items()}


def test_lower_epochs_other_attempts_and_other_versions_are_refused(tmp_path):
    listener, loop = socket.create_server(f"\0{tmp_path}"[:100], family=socket.AF_UNIX), Loop()
    signal.set_wakeup_fd(-1)
    heard = []
    Uplink(loop, listener, 2, heard.append, lambda: None)

    def attach(version, attempt, epoch):
        link = socket.socket(socket.AF_UNIX)
        link.connect(listener.getsockname())
        link.sendall(wire.encode(m.Attach(version, 0, attempt, epoch, False, True, 1, 1, "TERM")))
        for _ in range(2):
            loop.dispatch(loop.wait(5))
        return link, type(wire.Decoder().feed(link.recv(1000))[0])

    first, answer = attach(m.VERSION, 2, 5)
    assert answer is m.Hello
    stale = [(m.VERSION, 2, 4), (m.VERSION, 2, 5), (m.VERSION, 1, 9), (m.VERSION + 1, 2, 9)]
    assert [attach(*case)[1] for case in stale] == [m.Refused] * 4
    assert attach(m.VERSION, 2, 6)[1] is m.Hello and first.recv(1) == b""
    assert [message.epoch for message in heard] == [5, 6]
