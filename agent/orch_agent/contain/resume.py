"""A kernel timer that resumes this process if it was stopped.

Link, guardian and agent wake each other, but the last of them to go has nobody left to do that.
"""

from __future__ import annotations

import ctypes
import signal
import struct
import time
from contextlib import suppress
from typing import Any

from ..protocol.messages import KILL_WAIT

_SIGEV_SIGNAL, _SIGEVENT_SIZE = 0, 64

TURN = 1.0  # a loop must set its timer this often, or it would be spent when it is needed
LAST_TASK = TURN + KILL_WAIT + 1  # covers what a process does after its loop


class ResumeTimer:
    """It rings once for each `set`, because Linux stops repeating a timer whose signal is ignored."""

    def __init__(self) -> None:
        self._timer = ctypes.c_void_p()
        self._set: Any = None
        event = struct.pack("Pii", 0, signal.SIGCONT, _SIGEV_SIGNAL).ljust(_SIGEVENT_SIZE, b"\0")
        for name in (None, "librt.so.1"):  # the latter before glibc 2.34
            with suppress(OSError, AttributeError):
                library = ctypes.CDLL(name)
                if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)) == 0:
                    self._set = library.timer_settime
                break

    def set(self, seconds: float = LAST_TASK) -> None:
        if self._set:
            self._set(self._timer, 0, struct.pack("4l", 0, 0, int(seconds), int(seconds % 1 * 1e9)), None)
