"""Responses that follow a job. They read the store at the client's pace, so a slow one holds up nothing."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable

from starlette.concurrency import run_in_threadpool

from orch.model.report import Report, is_over
from orch.runtime.service import Jobs
from orch.store.reading import LogText

_POLL = 0.2
_KEEPALIVE = 15.0
_STEP = 256 << 10


async def _turns(jobs: Jobs, job_id: str, marker: Callable[[], object]) -> AsyncIterator[Report | None]:
    """Yields None whenever there may be something new, and at last the final report."""
    seen: object = object()
    idle = 0.0
    while True:
        runner = jobs.runners.get(job_id)
        if (runner is None or runner.ended.is_set()) and is_over(report := jobs.report(job_id)):
            yield report
            return
        if runner is None or marker() != seen or idle >= _KEEPALIVE:
            seen, idle = marker(), 0.0
            yield None
        await asyncio.sleep(_POLL)
        idle += _POLL


async def follow_logs(jobs: Jobs, job_id: str, text: LogText) -> AsyncIterator[bytes]:
    runner = jobs.runners.get(job_id)
    async for _ in _turns(jobs, job_id, lambda: runner and runner.journal.chunks_stored):
        while (data := await run_in_threadpool(text.read, _STEP)) is not None:
            yield data
        if runner and runner.journal.attempt > text.attempt:
            break
    yield text.finish()


async def follow_events(jobs: Jobs, job_id: str, after: int, follow: bool) -> AsyncIterator[str]:
    runner, folder, position = jobs.runners.get(job_id), jobs.find(job_id), 0
    async for final in _turns(jobs, job_id, lambda: runner and runner.journal.events_stored):
        events, position = await run_in_threadpool(folder.events, position)
        yield "".join(f"id: {e['id']}\ndata: {json.dumps(e)}\n\n" for e in events if e["id"] > after) or ":\n\n"
        if final:
            yield f"event: end\ndata: {json.dumps(final)}\n\n"
        if not follow:
            return
