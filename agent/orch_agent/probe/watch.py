"""The probe's thread: it tells the agent of progress, blocking and uncaught exceptions, and answers questions."""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import marshal
import os
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .recorder import Recorder

_signal: Any = __import__("_signal")  # `signal` and `socket` would pull in enum and slow every rank's start
_socket: Any = __import__("_socket")

_POLL, _POLL_WHILE_MOVING = 0.25, 0.5  # each look takes the GIL, which costs only a script that is getting somewhere
_DISTRIBUTED = "torch.distributed.distributed_c10d"


def install(folder: str) -> None:
    name, rank, world = os.environ["ORCH_PROBE"].split()
    outermost = os.environ.setdefault("ORCH_PROBE_PARENT", str(os.getpid())) == str(os.getpid())
    watch = Watch(folder, name, int(rank), int(world))
    if outermost:
        watch.connect()
        watch.start()
    else:
        sys.meta_path.insert(0, _StartOnImport(watch))


class _StartOnImport:
    """A Python child of a rank is usually a helper. It is watched only if it goes on to join the process group."""

    def __init__(self, watch: Watch) -> None:
        self._watch: Watch | None = watch

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch.distributed" and self._watch:
            watch, self._watch = self._watch, None
            try:
                watch.start()
            except Exception:
                return


class Watch:
    def __init__(self, folder: str, name: str, rank: int, world: int) -> None:
        self._folder = folder
        self._name = name
        self._rank = rank
        self._world = world
        self._pid = os.getpid()
        self._main = _thread.get_ident()
        self._lock = _thread.allocate_lock()
        self._socket: Any = None
        self._recorder: Recorder | None = None
        self._joined = False
        self._crashed = False
        self._finished = False
        self._last_pulse: Any = None
        self._pause = _POLL

    def connect(self) -> None:
        if self._socket is None:
            connection = _socket.socket(_socket.AF_UNIX)
            connection.settimeout(2)
            connection.connect("\0" + self._name)
            self._socket = connection
            dump = os.open(f"{self._folder}/dump.{self._pid}", os.O_WRONLY | os.O_CREAT, 0o600)
            faulthandler.register(_signal.SIGRTMAX - 3, dump)
        self._send("hello", (self._rank, self._joined))

    def start(self) -> None:
        if os.getpid() != self._pid:
            return
        atexit.register(self._at_exit)
        os.register_at_fork(before=self._before_fork, after_in_child=self._disown)
        # The thread inherits this mask, so it never takes a signal that is meant to wake the script.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, ())  # unlike threading.Thread, it is not listed or waited for
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _before_fork(self) -> None:
        # Python 3.12 warns of a fork beside other threads, and ours must not be the reason.
        if sys.version_info >= (3, 12) and len(sys._current_frames()) == 2:
            import warnings

            warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)

    def _disown(self) -> None:
        connection, self._socket = self._socket, None
        try:
            if connection:
                connection.close()
        except OSError:
            return

    def _send(self, kind: str, body: Any) -> None:
        if self._socket:
            data = marshal.dumps((kind, body), 2)
            self._socket.sendall(len(data).to_bytes(4, "big") + data, _socket.MSG_NOSIGNAL)

    def _run(self) -> None:
        try:
            while True:
                modules = len(sys.modules)  # counted here, so that our own imports are left out
                poll = select.poll()
                if self._socket:
                    poll.register(self._socket, select.POLLIN)
                questions = self._socket.recv(4096) if poll.poll(self._pause * 1000) else None
                with self._lock:
                    if self._finished or questions == b"":
                        return
                    if len(sys.modules) != modules:
                        self._send("importing", None)
                    self._look()
                    for line in (questions or b"").decode().splitlines():
                        self._answer(*line.split())
        except BaseException:
            self._disown()

    def _look(self) -> None:
        self._report_crash()
        recorder = self._recorder or self._find_recorder()
        if recorder is None:
            return
        if not self._joined and recorder.is_member(self._rank, self._world):
            self._joined = True
            self.connect()
        for kind, body in recorder.poll(self._joined, time.monotonic()):
            # A blocked rank repeats itself, because evidence counts only while it is fresh.
            if kind != "pulse" or body != self._last_pulse or body[2]:
                self._send(kind, body)
            if kind == "pulse":
                self._pause = _POLL_WHILE_MOVING if self._last_pulse and body[1] > self._last_pulse[1] else _POLL
                self._last_pulse = body

    def _find_recorder(self) -> Recorder | None:
        if hasattr(sys.modules.get(_DISTRIBUTED), "new_group"):
            from .recorder import Recorder

            self._recorder = Recorder(sys.modules[_DISTRIBUTED], self._main)
        return self._recorder

    def _answer(self, question: str, argument: str) -> None:
        from . import frames

        if question == "stack":
            self._send("stack", frames.describe(self._main, self._recorder.doing if self._recorder else ""))
        elif self._recorder and self._joined and (arrivals := self._recorder.arrivals(int(argument))):
            self._send("arrivals", arrivals)

    def _report_crash(self, exiting: bool = False) -> None:
        """Python sets sys.last_value before it calls sys.excepthook, so this works whoever has replaced the hook."""
        error = getattr(sys, "last_value", None)
        if error is None or self._crashed or not self._socket or sys.flags.inspect:
            return
        from . import frames

        if frames.ended_script(error, None if exiting else self._main):
            self._crashed = True
            self._send("error", frames.describe_error(error))
            if self._recorder and self._joined:
                self._send("issued", (self._recorder.issued(), True))

    def _at_exit(self) -> None:
        if os.getpid() != self._pid or not self._lock.acquire(timeout=2):
            return
        try:
            self._finished = True  # the thread must not be inside torch while the interpreter is torn down
            self._report_crash(exiting=True)
            self._look()
            if self._recorder and self._joined:
                self._send("issued", (self._recorder.issued(), True))
        except BaseException:
            self._disown()
        finally:
            self._lock.release()
