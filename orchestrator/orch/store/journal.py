"""Everything that a running job writes to its folder, on threads, so that nothing waits for the disk."""

import asyncio
import shutil
import time
from collections.abc import Callable
from typing import Any

from orch.concurrency.spool import Spool, in_thread
from orch.model.launch import Launch
from orch.model.report import LogEvent, Report
from orch.model.text import printable
from orch_agent.protocol.messages import Output

from .folder import JobFolder
from .logs import LogWriter

_MOST_UNWRITTEN = 256 << 20


class Journal:
    def __init__(self, folder: JobFolder, launch: Launch, complain: Callable[[str], object]):
        self.folder = folder
        self.attempt = self.chunks_stored = self.events_stored = 0  # so that followers look only when there is news
        self._launch = launch
        self._complain = complain
        self._loop = asyncio.get_running_loop()
        self._records, self._logs = Spool(), Spool()
        self._writer = LogWriter(folder.logs(0), 0)
        self._last_event = max((event["id"] for event in folder.events()[0]), default=0)
        self._state: tuple[Report, dict[str, Any] | None] | None = None
        self._written: object = None
        self._complained = False

    def event(self, kind: str, message: str, attempt: int, host: str = "") -> LogEvent:
        self._last_event += 1
        event = LogEvent(
            id=self._last_event,
            time=time.time(),
            kind=kind,
            attempt=attempt,
            host=host or None,
            message=printable(message),
        )

        def append() -> None:
            self.folder.append_event(event)
            self.events_stored += 1

        self.record(append)
        return event

    def save(self, report: Report, resume: dict[str, Any] | None) -> None:
        """A slow disk gets only the latest state."""
        self._state = report, resume
        self.record(self._write_state)

    def _write_state(self) -> None:
        state = self._state
        if state and state is not self._written:
            self.folder.write_state(*state)
            self._written = state

    @property
    def is_current(self) -> bool:
        return self._state is self._written

    def record(self, write: Callable[[], object]) -> None:
        def task() -> None:
            try:
                write()
            except OSError as error:
                self._trouble(error.strerror or str(error))

        self._records.put(task)

    async def saved(self, limit: float = 5.0) -> None:
        await self._records.drain(limit)

    async def open_logs(self, attempt: int, recover: bool) -> dict[int, int]:
        self._logs.put(self._writer.close)
        self.attempt = attempt
        self._writer = LogWriter(self.folder.logs(attempt), self._launch.spec.log_limit)
        return await in_thread(self._writer.recover) if recover else {}

    def output(self, node: int, chunk: Output, then: Callable[[], object]) -> None:
        """`then` is called on the log thread, once the chunk is stored."""
        writer = self._writer

        def store() -> None:
            writer.write(node, chunk)
            self.chunks_stored += 1
            if writer.problem:
                self._trouble(writer.problem)
            then()

        if self._logs.backlog < _MOST_UNWRITTEN:
            self._logs.put(store, len(chunk.data) + 200)
        else:
            self._trouble("the disk does not answer")

    @property
    def output_is_stuck(self) -> bool:
        return self._logs.stalled(2.0)

    async def stored(self) -> None:
        await self._logs.drain(30)

    async def finish(self) -> None:
        self._logs.put(self._writer.close)
        if self._launch.spec.sync:
            self.record(lambda: shutil.rmtree(self.folder.path / "snapshot", ignore_errors=True))
        await self.saved()
        self._logs.close()

    async def close(self) -> None:
        await self.saved(1)
        self._records.close()

    def _trouble(self, problem: str) -> None:
        if not self._complained:
            self._complained = True
            self._call(lambda: self._complain(f"cannot write to {self.folder.path}: {problem}; the job goes on"))

    def _call(self, function: Callable[[], object]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(function)
