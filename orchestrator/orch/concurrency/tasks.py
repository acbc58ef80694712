"""Background tasks that have an owner. Every task in orch that nobody awaits is started here."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

OnFailure = Callable[[Exception], object]


class Tasks:
    """Unlike a TaskGroup, it leaves to its owner what a failure means, because most must not end a job."""

    def __init__(self, on_failure: OnFailure) -> None:
        self._on_failure = on_failure
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._collect)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _collect(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._on_failure(error)
