"""Work that can block without limit (a disk, a terminal, a webhook), kept off the event loop."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_STALL = 1.0


class Spool:
    """Runs tasks in order on a thread that never holds up an exit."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], int] | None] = queue.SimpleQueue()
        self._added = self._done = 0  # each has one writer, so neither needs a lock
        self._moved = time.monotonic()
        self._thread: threading.Thread | None = None

    @property
    def backlog(self) -> int:
        return self._added - self._done

    def stalled(self, seconds: float = _STALL) -> bool:
        return self.backlog > 0 and time.monotonic() - self._moved > seconds

    def progress(self) -> None:
        self._moved = time.monotonic()

    def put(self, task: Callable[[], object], size: int = 1) -> None:
        if not self.backlog:
            self.progress()
        self._added += size
        self._tasks.put((task, size))
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    async def drain(self, limit: float, patience: float = 2 * _STALL) -> bool:
        """Wait for what has been put so far, for `limit` at most and only while it moves."""
        target, deadline = self._added, time.monotonic() + limit
        while self._done < target and not self.stalled(patience) and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
        return self._done >= target

    def close(self) -> None:
        self._tasks.put(None)

    def _run(self) -> None:
        while entry := self._tasks.get():
            entry[0]()
            self.progress()
            self._done += entry[1]


async def in_thread(work: Callable[[], T]) -> T:
    """Like asyncio.to_thread, whose threads an exit would wait for."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
