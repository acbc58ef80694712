"""Acting on what the probes show during one attempt: deadlocks, stalls, stragglers and requests for stacks."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orch.core.plan import Plan
from orch.diagnose import stacks, stall
from orch.diagnose.watch import Watch
from orch.model.cause import Cause
from orch.model.text import duration, name_ranks
from orch_agent import messages as m

from .session import Session

_LOOK = 0.2
_STACK_WAIT = 3.0
_FIRST_SURVEY, _SURVEY = 2.0, 59.0  # a survey costs each rank about 20 ms
_SIGHT_AFTER = 10.0
_BLIND = {
    m.UNSEEN: "not monitored: no probe reported (not Python, run with -I, -E or -S, or PYTHONPATH was overwritten)",
    m.NO_RECORDER: "not monitored for deadlocks: this torch has no usable flight recorder",
}

Entries = list[dict[str, Any]]


class Watchdog:
    def __init__(
        self,
        plan: Plan,
        sessions: Sequence[Session],
        warn: Callable[[str, str, Cause | None], None],
        condemn: Callable[[Cause, list[dict[str, Any]]], None],
    ) -> None:
        self.watch = Watch(plan, time.monotonic())
        self._plan = plan
        self._sessions = sessions
        self._warn = warn
        self._condemn = condemn
        self._said: set[object] = set()
        self._unseen: set[int] = set()
        self._requests: dict[int, tuple[set[int], Entries, asyncio.Event]] = {}
        self._numbers = itertools.count(1)

    def hear(self, node: int, message: m.Message) -> None:
        self.watch.hear(node, message, time.monotonic())
        if isinstance(message, m.Outcome) and not message.seen and not message.told:
            self._unseen.add(message.rank)
        elif isinstance(message, m.Stacks) and message.request in self._requests:
            pending, entries, answered = self._requests[message.request]
            entries += message.ranks if node in pending else []
            pending.discard(node)
            if not pending:
                answered.set()

    async def stacks(self) -> list[dict[str, Any]]:
        return stacks.group(await self._ask_stacks(), self._plan.host_of)

    async def run(self) -> None:
        """While the attempt runs."""
        began = self.watch.progressed = time.monotonic()
        surveying = asyncio.create_task(self._survey())
        try:
            while True:
                await asyncio.sleep(_LOOK)
                now = time.monotonic()
                await self._look_for_deadlock(now)
                await self._look_for_stall(now)
                if now - began > _SIGHT_AFTER:
                    self.mention_blind_spots(running=True)
        finally:
            surveying.cancel()

    async def _survey(self) -> None:
        """Soon after the first collective, then less and less often."""
        while not self.watch.collectives:
            await asyncio.sleep(_LOOK)
        pause = _FIRST_SURVEY
        while True:
            await asyncio.sleep(pause)
            self._broadcast(m.AskArrivals(max(16, min(500, 100_000 // self._plan.world_size))))
            await asyncio.sleep(1)
            self._look_for_straggler()
            pause = min(pause * 1.5, _SURVEY)

    def mention_blind_spots(self, running: bool) -> None:
        for sight, why in _BLIND.items() if self._plan.launch.spec.probe else ():
            ranks = [number for number, rank in self.watch.ranks.items() if running and rank.sight == sight]
            ranks += self._unseen if sight == m.UNSEEN else ()
            if ranks and self._first_time(why):
                self._warn("unmonitored", f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} {why}", None)

    def _first_time(self, what: object) -> bool:
        new = what not in self._said
        self._said.add(what)
        return new

    def _busy(self) -> dict[int, Session]:
        """The nodes that still have ranks."""
        running = self.watch.ranks.keys()
        return {
            node: session for node, session in enumerate(self._sessions) if not running.isdisjoint(session.seat.ranks)
        }

    def _broadcast(self, message: m.Message) -> None:
        for session in self._sessions:
            session.send(message)

    async def _ask_stacks(self, last_resort: bool = False, wait: float = _STACK_WAIT) -> Entries:
        number = next(self._numbers)
        _, entries, answered = self._requests[number] = set(self._busy()), [], asyncio.Event()
        self._broadcast(m.AskStacks(number, last_resort))
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), wait if self.watch.ranks else 0)
        finally:
            del self._requests[number]
        return entries

    async def _look_for_deadlock(self, now: float) -> None:
        policy = self._plan.launch.spec.hang.deadlock
        finding = self.watch.deadlock(now) if policy != "ignore" else None
        if finding is None:
            return
        if policy == "kill" and finding.may_kill:
            self._condemn(finding.cause, stacks.group(await self._ask_stacks(wait=0.5), self._plan.host_of))
        elif self._first_time(finding.cause.message):
            why = "hang.deadlock is warn" if finding.may_kill else "on NCCL this is only a warning; see hang.kill_after"
            self._warn("deadlock", f"{finding.cause.message} (not killed: {why})", finding.cause)

    async def _look_for_stall(self, now: float) -> None:
        hang, watch = self._plan.launch.spec.hang, self.watch
        since = watch.progressed
        kill = hang.kill_after is not None and now - since >= hang.kill_after
        warn = hang.warn_after is not None and now - since >= hang.warn_after and since not in self._said
        # A node that cannot be heard may be making progress.
        if not (kill or warn) or any(session.silence > _STACK_WAIT for session in self._busy().values()):
            return
        if kill:
            await asyncio.sleep(1.5)  # for a beat from every node, in case progress has just been made
        if watch.progressed != since:
            return
        waiting, exited = watch.waiting, len(watch.exited)
        entries = await self._ask_stacks(last_resort=kill)
        if watch.progressed != since and not kill:
            return
        cause = stall.describe(entries, waiting, self._plan.host_of, exited, now - since)
        if finding := watch.deadlock(time.monotonic()):
            cause = replace(cause, ranks=finding.cause.ranks, hosts=finding.cause.hosts)
            cause = replace(cause, message=f"no progress for {duration(round(now - since))}; {finding.cause.message}")
        if warn and self._first_time(since):
            self._warn("stall", cause.message, cause)
        if kill:
            self._condemn(cause, stacks.group(entries, self._plan.host_of))

    def _look_for_straggler(self) -> None:
        late = self.watch.take_straggler()
        if late and self._first_time(("straggler", late.rank)):
            who = f"rank {late.rank} on {self._plan.host_of[late.rank]}"
            story = f"it arrived last at {late.times} recent collectives, typically {late.seconds * 1000:.0f} ms late"
            self._warn("straggler", f"{who} is a straggler: {story}", None)
