"""Finding an address of the master that its peers can really reach, and the interface for Gloo."""

from __future__ import annotations

import fcntl
import os
import select
import socket
import struct
import time
from contextlib import suppress

from ..contain import procs
from ..loop import Loop
from ..protocol.messages import LaunchError

_REACH_TIMEOUT = 5.0
_RUNNER_UP = 0.2  # how long other addresses get once one has answered
_SIOCGIFCONF, _IFREQ_SIZE = 0x8912, 16 + 8 + 2 * struct.calcsize("P")


def interfaces() -> dict[str, str]:
    """This node's addresses, without loopback and link-local ones, and the interface of each."""
    import array

    found = {}
    table = array.array("B", bytes(_IFREQ_SIZE * 256))
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFCONF, struct.pack("iP", len(table), table.buffer_info()[0]))
    for start in range(0, struct.unpack("iP", reply)[0], _IFREQ_SIZE):
        entry = table[start : start + _IFREQ_SIZE].tobytes()
        found[socket.inet_ntoa(entry[20:24])] = os.fsdecode(entry[:16].partition(b"\0")[0])
    for line in procs.read_file("/proc/net/if_inet6").decode().splitlines():
        address, _, _, scope, _, name = line.split()
        if scope == "00":
            found[socket.inet_ntop(socket.AF_INET6, bytes.fromhex(address))] = name
    return {address: name for address, name in found.items() if not address.startswith("127.")}


def hostname_address() -> str:
    """What Gloo would bind if left alone."""
    try:
        return str(socket.getaddrinfo(socket.gethostname().encode(), None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return ""


def candidates() -> list[str]:
    """Addresses to offer, the likeliest first."""
    own = interfaces()
    login = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    return list(dict.fromkeys(address for address in [hostname_address(), *login, *own] if address in own))


class MasterPort:
    """Listens on the master port until the ranks start, which keeps it free and lets peers try each address."""

    def __init__(self, wanted: int, preferred: int) -> None:
        self.word = os.urandom(8).hex()
        for port in [wanted] if wanted else [preferred] * bool(preferred) + [0] * 3:
            try:
                self._listener, self._claim = self._take(port)
                break
            except OSError as error:
                reason = os.strerror(error.errno or 0)
        else:
            raise LaunchError("port", f"master port {wanted} is not free ({reason}); choose another, or leave it unset")
        self.number: int = self._listener.getsockname()[1]

    @staticmethod
    def _take(port: int) -> tuple[socket.socket, socket.socket]:
        if socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        else:
            listener = socket.create_server(("", port), backlog=4096)
        listener.setblocking(False)
        # Rank 0 binds the port only after its imports. Until then this name keeps other orch jobs off it.
        claim = socket.socket(socket.AF_UNIX)
        claim.bind(f"\0orch-port-{listener.getsockname()[1]}")
        return listener, claim

    def serve(self, loop: Loop) -> None:
        def hang_up(peer: socket.socket) -> None:
            loop.forget(peer.fileno())
            peer.close()

        def greet() -> None:
            with suppress(OSError):
                peer, _ = self._listener.accept()
                # The peer closes first, or TIME_WAIT would leave the port looking taken.
                loop.watch(peer.fileno(), lambda: hang_up(peer))
                peer.send(self.word.encode(), socket.MSG_DONTWAIT)

        loop.watch(self._listener.fileno(), greet)

    def free(self, loop: Loop) -> None:
        loop.forget(self._listener.fileno())
        self._listener.close()


def reach(addresses: list[str], port: int, word: str) -> list[str]:
    """The addresses at which the master answers. The word tells it from a stranger, as on a Docker bridge."""
    poll, trying, reached = select.poll(), {}, []
    for address in addresses:
        with suppress(OSError):
            attempt = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
            attempt.setblocking(False)
            attempt.connect_ex((address, port))
            trying[attempt.fileno()] = address, attempt
            poll.register(attempt, select.POLLIN)
    deadline = time.monotonic() + _REACH_TIMEOUT
    while trying and (left := deadline - time.monotonic()) > 0:
        for fd, _ in poll.poll(left * 1000):
            poll.unregister(fd)
            address, attempt = trying.pop(fd)
            with attempt, suppress(OSError):
                if attempt.recv(64) == word.encode():
                    reached.append(address)
                    deadline = min(deadline, time.monotonic() + _RUNNER_UP)
    for _, attempt in trying.values():
        attempt.close()
    return reached


def gloo_interface(master: str) -> str:
    """The interface that leads to the master, if the hostname would send Gloo somewhere that peers cannot follow."""
    default, own = hostname_address(), interfaces()
    if default in own and not own[default].startswith(("docker", "virbr", "br-", "cni", "podman")):
        return ""
    source = ""
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(master.encode(), 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(address)  # a route look-up; nothing is sent
            source = route.getsockname()[0]
    # On the master itself, master_addr may be that same hostname.
    return own.get(source) or next((own[address] for address in candidates() if address != default), "")
