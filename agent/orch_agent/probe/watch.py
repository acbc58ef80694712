"""The probe's thread: it tells the agent of progress, blocking and errors, and answers its questions."""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

from . import errors, exits, frames
from .connection import Connection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from ..evidence import Error, Inside, Progress, Snapshot
    from .motion import Motion
    from .observer import Observer

signals: Any = __import__("_signal")

_POLL, _POLL_WHILE_MOVING = 0.25, 0.5  # each look takes the GIL, which costs only a script that is getting somewhere
_HANDLING = 0.5  # how long an exception must stay in flight before it is worth a look
_STUCK = 2.0
_MOST_MISREADS = 20
_DISTRIBUTED = "torch.distributed.distributed_c10d"
_LOADER = "torch.utils.data._utils.worker"


class Watch:
    def __init__(self, folder: str, name: str, rank: int, world: int) -> None:
        self._folder = folder
        self._name = name
        self._rank = rank
        self._world = world
        self._started = time.time()
        self._hooked = False
        self._reset()

    def _reset(self) -> None:
        """All that belongs to one process."""
        self._pid = os.getpid()
        self._main = _thread.get_ident()
        self._lock = _thread.allocate_lock()
        self._connection: Connection | None = None
        self._observer: Observer | None = None
        self._running = self._finished = self._crashed = self._stuck = self._worker = False
        self._handled: tuple[object, float] = None, 0.0
        self._error: Error | None = None
        self._motion: Motion | None = None
        self._moved = 0.0
        self._progress: Progress | None = None
        self._snapshot: Snapshot | None = None
        self._pause = _POLL
        self._misreads = 0

    @property
    def _member(self) -> bool:
        return bool(self._observer and self._observer.member)

    def connect(self) -> None:
        if self._connection is None or not self._connection.intact:
            self._disconnect()
            self._connection = Connection(self._name, "" if self._worker else f"{self._folder}/dump.{self._pid}")
            self._progress = self._snapshot = None
        role = "worker" if self._worker else "member" if self._member else "python"
        self._send("hello", {"rank": self._rank, "role": role, "dump": self._connection.dump_descriptor})
        if not self._worker:
            self._send_settings()
        if self._error:
            self._send("error", self._error)
            self._send("stuck", self._stuck)

    def _send_settings(self) -> None:
        """A wrapper or the script itself may have set secrets, or how torch treats NCCL's errors."""
        variables = vars(os.environ).get("_data", {}).copy()  # in one step, since the script may be changing them
        self._send("settings", {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()})

    def start(self) -> None:
        if self._pid != os.getpid():
            self._reset()
        if self._running:
            return
        self._running = True
        if not self._hooked:
            self._hooked = True
            atexit.register(self._at_exit)
            os.register_at_fork(before=self._before_fork, after_in_child=self._forked)
            exits.watch(self._exit_requested)
        # The thread inherits this mask, so it never takes a signal that is meant to wake the script.
        mask = signals.pthread_sigmask(signals.SIG_BLOCK, signals.valid_signals())
        try:
            _thread.start_new_thread(self._run, ())  # unlike threading.Thread, it is not listed or waited for
        finally:
            signals.pthread_sigmask(signals.SIG_SETMASK, mask)

    def _before_fork(self) -> None:
        # Python 3.12 warns of a fork beside other threads, and ours must not be the reason.
        if sys.version_info >= (3, 12) and len(frames.threads()) == 1:
            import warnings

            warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)

    def _forked(self) -> None:
        try:
            self._disconnect()
            self._reset()
            callers = frames.chain(sys._getframe())
            if any(frame.f_code.co_filename.endswith("torch/utils/data/dataloader.py") for frame in callers):
                self._worker = True
                self.connect()
                self.start()
        except Exception:
            self._finished = True

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _send(self, kind: str, body: Any) -> None:
        if self._connection:
            self._connection.send(kind, body)

    def _run(self) -> None:
        looked = 0.0
        try:
            while True:
                modules = len(sys.modules)  # counted here, so that our own imports are left out
                sampling = self._observer if self._observer and self._observer.sampler else None
                pause = sampling.sampler.pause if sampling and sampling.sampler else 5 if self._worker else self._pause
                questions = self._connection.receive(pause) if self._connection else time.sleep(pause) or []  # type: ignore[func-returns-value]
                with self._lock:
                    if self._finished:
                        return
                    now = time.monotonic()
                    if len(sys.modules) != modules and not self._worker:
                        self._send("importing", None)
                    if sampling and (arrivals := sampling.sample(now)):
                        self._send("arrivals", arrivals)
                    if not self._worker and (not sampling or now - looked >= self._pause):
                        looked = now
                        self._look(now)
                    for line in questions:
                        self._answer(*line.split())
        except BaseException as error:
            self._give_up(error)

    def _give_up(self, error: BaseException) -> None:
        try:
            if not isinstance(error, EOFError):
                self._send("fault", errors.describe(error, "crashed")["traceback"])
        except Exception:
            pass
        self._disconnect()

    def _look(self, now: float, exiting: bool = False) -> None:
        if self._connection and not self._connection.intact:
            self.connect()
        if not self._connection and getattr(sys.modules.get(_LOADER), "_worker_info", None):
            self._worker = True
            self.connect()
            return
        running = frames.threads()
        self._look_for_errors(running.get(self._main), now)
        observer = self._observer or self._find_torch(now)
        if observer is None:
            return
        try:
            was_member = observer.member
            if observer.check_membership(self._rank, self._world, exiting) and not was_member:
                self.connect()
            progress = observer.look(running, now)
        except (LookupError, RuntimeError, ValueError):
            # The script may have made or destroyed a group while we read it, but not at every look.
            self._misreads += 1
            if self._misreads < _MOST_MISREADS:
                return
            raise
        self._misreads = 0
        if observer.snapshot != self._snapshot:
            self._snapshot = observer.snapshot
            self._send("snapshot", observer.snapshot)
        # A rank with a snapshot repeats itself, because evidence counts only while it is fresh.
        if progress != self._progress or observer.snapshot:
            self._send("progress", progress)
        moving = self._progress and progress["moves"] != self._progress["moves"]
        self._pause, self._progress = _POLL_WHILE_MOVING if moving else _POLL, progress

    def _find_torch(self, now: float) -> Observer | None:
        if hasattr(sys.modules.get(_DISTRIBUTED), "new_group"):
            from .observer import Observer

            self._observer = Observer(sys.modules[_DISTRIBUTED], self._main, now)
        return self._observer

    def _answer(self, question: str, argument: str) -> None:
        observer = self._observer
        if question == "stack":
            self._send("stack", self._inside())
        elif question == "trace" and observer:
            observer.allow_device_queries()
        elif question == "arrivals" and observer and (arrivals := observer.survey(int(argument), time.monotonic())):
            self._send("arrivals", arrivals)

    def _inside(self) -> Inside:
        running, observer = frames.threads(), self._observer
        main = running.get(self._main)
        return {
            "threads": frames.all_stacks(running, self._main),
            "activity": (observer and observer.activity) or ("exiting" if frames.is_exiting(main) else ""),
            "lock": frames.build_lock(main),
            "issued": observer.issued() if observer else {},
            "evaluating": bool(observer and observer.evaluating()),
        }

    def _look_for_errors(self, main: FrameType | None, now: float) -> None:
        if self._crashed or not self._connection or sys.flags.inspect:
            return
        # Python sets sys.last_value before it calls sys.excepthook, so this works whoever has replaced the hook.
        error = getattr(sys, "last_value", None)
        if error is not None and errors.ended_script(error, main):
            self._crash(error)
            return
        error = errors.in_flight(self._main) if main else None
        if error is None or main is None or not errors.exit_status(error):
            if self._error and not frames.is_exiting(main):
                self._set_error(None)
            self._handled = None, now
            return
        handler = error.__traceback__ and error.__traceback__.tb_frame
        place = id(error), type(error), handler and handler.f_lineno
        if place != self._handled[0]:
            if self._error and self._handled[0] and place[:2] != self._handled[0][:2]:  # type: ignore[index]
                self._set_error(None)
            self._handled = place, now
        elif now - self._handled[1] >= _HANDLING:
            from . import motion, unwinding

            self._handled = place, float("inf")
            self._set_error(errors.describe(error, unwinding.state(error, main, self._started)))
            self._motion = self._motion or motion.Motion(self._main)
        if self._error and self._motion:
            # A clean-up that is getting somewhere is left to finish. One that waits for peers is judged with them.
            self._moved = now if self._motion.moved(now) else self._moved
            self._set_stuck(now - self._moved >= _STUCK and not (self._progress and self._progress["waiting"]))

    def _set_error(self, error: Error | None) -> None:
        self._error, self._stuck = error, False
        self._send_settings()
        self._send("error", error)

    def _crash(self, error: BaseException, caller: str = "") -> None:
        self._crashed = True
        self._set_error(errors.describe(error, "crashed", caller))
        self._set_stuck(True)
        if self._observer and self._member:
            self._send("last", self._observer.last_words(time.monotonic()))

    def _set_stuck(self, stuck: bool) -> None:
        if stuck != self._stuck:
            self._stuck = stuck
            self._send("stuck", stuck)

    def _exit_requested(self, error: SystemExit, caller: str) -> None:
        """On the main thread, when a sys.exit has reached the top."""
        if self._connection and not self._crashed and self._lock.acquire(timeout=2):
            try:
                if errors.exit_status(error):
                    self._crash(error, caller)
                elif self._error:
                    self._set_error(None)
            except BaseException as fault:
                self._give_up(fault)
            finally:
                self._lock.release()

    def _at_exit(self) -> None:
        if not self._running or self._worker or not self._lock.acquire(timeout=2):
            return
        try:
            self._finished = True  # the thread must not be inside torch while the interpreter is torn down
            self._look(time.monotonic(), exiting=True)
            if self._error and not self._crashed:
                self._set_error(None)
            if self._observer and self._member:
                self._send("last", self._observer.last_words(time.monotonic()))
        except BaseException as error:
            self._give_up(error)
        finally:
            self._lock.release()
