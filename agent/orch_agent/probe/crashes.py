"""Following the main thread's errors from one look to the next."""

from __future__ import annotations

import sys

from . import errors, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.evidence import Error
    from .motion import Motion

_HANDLING = 0.5  # how long an exception must stay in flight before it is worth a look
_STUCK = 2.0


class Crashes:
    def __init__(self, main: int, started: float) -> None:
        self.error: Error | None = None
        self.ended = False  # the script has ended with that error
        self.stuck = False  # it has ended, or has stopped moving while it cleans up
        self._main = main
        self._started = started
        self._exception: object = None  # tells one from the next, without keeping it alive
        self._line: int | None = None
        self._due = self._moved = 0.0
        self._motion: Motion | None = None

    def look(self, now: float, waiting: bool) -> None:
        """`waiting` is whether the rank waits for its peers."""
        if self.ended or sys.flags.inspect:
            return
        # Python sets sys.last_value before it calls sys.excepthook, so this works whoever has replaced the hook.
        error = getattr(sys, "last_value", None)
        if error is not None and errors.ended_script(error, self._main):
            self._end(errors.describe(error, "crashed"))
            return
        error = errors.in_flight(self._main)
        if error is None or not errors.exit_status(error):
            self.error, self.stuck, self._exception = None, False, None
            return
        self._follow(error, now)
        if self.error and self._motion:
            # A clean-up that is getting somewhere is left to finish. One that waits for peers is judged with them.
            self._moved = now if self._motion.moved(now) else self._moved
            self.stuck = now - self._moved >= _STUCK and not waiting

    def exit(self, request: SystemExit, caller: str) -> None:
        if errors.exit_status(request) and not self.ended:
            self._end(errors.describe(request, "crashed", caller))

    def _end(self, error: Error) -> None:
        self.error, self.ended, self.stuck = error, True, True

    def _follow(self, error: BaseException, now: float) -> None:
        line = error.__traceback__.tb_frame.f_lineno if error.__traceback__ else None
        if self._exception != (id(error), type(error)):
            self.error, self.stuck, self._exception, self._line = None, False, (id(error), type(error)), -1
        if line != self._line:
            self._line, self._due, self.stuck, self._moved = line, now + _HANDLING, False, now
        elif now >= self._due and (main := frames.threads().get(self._main)):
            from . import motion, unwinding

            self._due = float("inf")
            self.error = errors.describe(error, unwinding.state(error, main, self._started))
            self._motion = self._motion or motion.Motion(self._main)
