"""Starting children from worker threads while the loop alone collects exits."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..loop import Loop
from . import procs, reaper

_TIDYING = 1.0  # seconds that a worker thread gets to notice a stop, and to remove what it has half made


class Children:
    def __init__(self, loop: Loop) -> None:
        self.closed = False  # once stopping, nothing new may start
        self.helpers: set[int] = set()  # children of our own, such as nvidia-smi, that a sick driver may never let go
        self._wait_until = 0.0
        self._starting: set[int] = set()  # threads that are in `start`
        self._loop = loop
        self._watchers: dict[int, Callable[[int], object]] = {}
        self._early: dict[int, int] = {}  # exits collected before the starting thread could name its child

    def close(self) -> None:
        self.closed = True
        self.wait_for_threads()
        for pid in list(self.helpers):
            procs.send(-pid, signal.SIGKILL)

    def wait_for_threads(self) -> None:
        self._wait_until = time.monotonic() + _TIDYING

    def start(self, argv: Sequence[str], env: dict[str, str], **options: Any) -> int:
        """Start a child in its own session. The kernel kills its group if the agent dies."""
        self._starting.add(threading.get_ident())  # before `closed` is read, so that `collect` cannot miss a child
        try:
            return self._start(argv, env, **options)
        finally:
            self._starting.remove(threading.get_ident())

    def _start(self, argv: Sequence[str], env: dict[str, str], helper: bool = False, **options: Any) -> int:
        if self.closed:
            raise InterruptedError("the job is stopping")
        tripwire, held = os.pipe()  # `held` stays open for as long as the agent lives
        try:
            options.setdefault("stdin", subprocess.DEVNULL)
            inherited = (tripwire, *options.pop("pass_fds", ()))
            child = subprocess.Popen(argv, env=env, start_new_session=True, pass_fds=inherited, **options)
            if helper:
                self._loop.call(lambda: self._add_helper(child.pid))
            child.returncode = 0  # or Popen would collect the exit itself when it is garbage
            try:
                procs.signal_on_activity(tripwire, -child.pid, signal.SIGKILL)
            except ProcessLookupError:
                os.close(held)
        finally:
            os.close(tripwire)
        return child.pid

    def watch(self, pid: int, on_exit: Callable[[int], object]) -> None:
        if pid in self._early:
            on_exit(self._early.pop(pid))
        else:
            self._watchers[pid] = on_exit

    def run(self, argv: Sequence[str], env: dict[str, str], timeout: float | None = None, **options: Any) -> int:
        """From a worker thread: run a child to its end. A stop of the job ends it too."""
        pid = self.start(argv, env, **options)
        statuses: list[int] = []
        ended = threading.Event()

        def on_exit(status: int) -> None:
            statuses.append(status)
            ended.set()

        self._loop.call(lambda: self.watch(pid, on_exit))
        if not ended.wait(timeout):
            procs.send(-pid, signal.SIGKILL)
            raise TimeoutError(f"no answer in {timeout:g} s")
        return statuses[0]

    def collect(self) -> bool:
        """True when the tree is empty and no thread can add to it."""
        if not self._loop.busy_threads:
            self._early.clear()
        # A thread that hangs on a filesystem can start nothing once we have closed, and ends with the agent.
        threads_may_add = self._starting or not self.closed or time.monotonic() < self._wait_until
        empty = reaper.reap(self._exited) or (self.closed and not threads_may_add and self._only_helpers())
        return empty and not (self._loop.busy_threads and threads_may_add)

    def _add_helper(self, pid: int) -> None:
        if (process := procs.read(pid)) and process.parent == os.getpid():  # or it has been collected already
            self.helpers.add(pid)

    def _only_helpers(self) -> bool:
        family = procs.descendants(procs.table(), [os.getpid()]) if self.helpers else []
        return bool(family) and all(process.group in self.helpers for process in family)

    def _exited(self, pid: int, status: int) -> None:
        self.helpers.discard(pid)
        if pid in self._watchers:
            self._watchers.pop(pid)(status)
        else:
            self._early[pid] = status
