"""A small event loop, since asyncio would double the agent's start-up time and memory."""

from __future__ import annotations

import os
import select
import signal
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress


class Loop:
    def __init__(self) -> None:
        self.busy_threads = 0
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._calls: deque[Callable[[], object]] = deque()
        self._alarm, self._ring = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._ring, warn_on_full_buffer=False)
        self.watch(self._alarm, lambda: os.read(self._alarm, 4096))

    def watch(self, fd: int, handler: Callable[[], object], write: bool = False) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, select.POLLIN | (select.POLLOUT if write else 0))

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def call(self, function: Callable[[], object]) -> None:
        """Run `function` on the loop. Safe from threads and signal handlers."""
        self._calls.append(function)
        with suppress(BlockingIOError):
            os.write(self._ring, b"!")

    def in_thread(self, work: Callable[[], object], stay: bool = False) -> None:
        """For anything that may touch a shared filesystem or the network.

        With `stay` the thread never ends. Linux sends a parent-death signal when the thread that forked a child ends.
        """

        def finished() -> None:
            self.busy_threads -= 1

        def run() -> None:
            try:
                work()
            finally:
                self.call(finished)
            if stay:
                threading.Event().wait()

        self.busy_threads += 1
        threading.Thread(target=run, daemon=True).start()

    def wait(self, seconds: float) -> list[int]:
        return [fd for fd, _ in self._poll.poll(max(seconds, 0) * 1000)]

    def dispatch(self, ready: list[int]) -> None:
        for fd in ready:
            if fd in self._handlers:
                with suppress(BlockingIOError):
                    self._handlers[fd]()
        while self._calls:
            self._calls.popleft()()
