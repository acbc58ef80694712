"""The agent's pure parts, and its refusal of stale links."""

import signal
import socket

from orch_agent.contain.lease import Lease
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


def test_output_waits_for_credit_and_is_sent_again_until_it_has_it():
    backlog = output.Backlog()
    for _ in range(20):
        backlog.add(0, m.STDOUT, bytes(output.WINDOW // 4))
    assert [chunk.seq for chunk in iter(backlog.take, None)] == [1, 2, 3, 4]
    backlog.credit(2)
    assert [chunk.seq for chunk in backlog.after(3)] == [4]
    assert [chunk.seq for chunk in iter(backlog.take, None)] == [5, 6]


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
