"""Whether the master's address, for which a rank waits, can be reached from this node."""

from __future__ import annotations

import socket
import threading
import time

from ..protocol.evidence import MasterProblem

_CONNECT_TIMEOUT = 5.0


class MasterCheck:
    """Tries the address that a rank waits for, about once a second, until it answers."""

    def __init__(self, address: bytes, port: int) -> None:
        self._target = address, port
        self._problem: MasterProblem = ""
        self._next = time.monotonic() + 1

    def problem(self, now: float) -> MasterProblem:
        if now >= self._next:
            self._next = float("inf")
            threading.Thread(target=self._try, daemon=True).start()
        return self._problem

    def _try(self) -> None:
        try:
            socket.create_connection(self._target, _CONNECT_TIMEOUT).close()  # type: ignore[arg-type]
        except ConnectionRefusedError:
            self._problem = "refused"
        except (OSError, OverflowError):
            self._problem = "invalid" if set(self._target[0]) & set(b"@/ ") else "unreachable"
        else:
            self._problem = ""
            return
        self._next = time.monotonic() + 1
