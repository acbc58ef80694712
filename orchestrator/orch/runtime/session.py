"""The coordinator's tie to one node for one attempt. It outlives any single link."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress

from orch.machines import upgrade
from orch.machines.events import Connected, Heard, Lost, NodeEvent, Unreachable
from orch.model.plan import Plan
from orch.model.text import duration
from orch.transport.channel import Channel, Dial, DialError
from orch_agent.protocol import messages as m
from orch_agent.protocol import wire

_SUSPENDED_LEASE = 7 * 86400.0
_MOST_LINKS = 3
_LOOK_AFTER_CLOSE, _LOOK_AFTER_SILENCE = 8.0, 2.0  # time for a new link to find out what is left on a lost node
_WANTED = (m.Prepare, m.Reach, m.Start, m.Inspect, m.Stop, m.Kill)  # restated on every link


class Session:
    def __init__(
        self, plan: Plan, node: int, dial: Dial, report: Callable[[NodeEvent], None], epoch: int, create: bool
    ) -> None:
        self.placement = plan.placements[node]
        self.received = 0  # the last Output passed on
        self.heard = time.monotonic()
        self.greeted = False
        self.empty = False
        self.drained = asyncio.Event()  # no more output will come
        self._plan = plan
        self._node = node
        self._dial = dial
        self._report = report
        self._epoch = epoch
        self._create = create
        self._lease = plan.launch.lease
        self._lease_end = self.heard + self._lease
        self._suspended = False
        self._dialled = not create
        self._lost = False
        self._over = False
        self._credit = 0
        self._revision = m.REVISION
        self._wanted: dict[type, m.Message] = {}
        self._links: list[Channel] = []  # oldest first; there are several only until the newest is greeted
        self._tasks: set[asyncio.Task[None]] = set()
        self._dialling: asyncio.Task[None] | None = None
        self._next_dial = 0.0

    def start(self) -> None:
        if not self._over:
            self._dialling = asyncio.create_task(self._connect())

    @property
    def silence(self) -> float:
        return time.monotonic() - self.heard

    def send(self, message: m.Message) -> None:
        if isinstance(message, _WANTED):
            self._wanted[type(message)] = message
        frame = wire.encode(message)
        # All else may arrive twice.
        for link in self._links[:1] if isinstance(message, m.Signal) else self._links:
            link.write(frame)

    def credit(self, seq: int) -> None:
        if seq > self._credit:
            self._credit = seq
            self.send(m.Credit(seq))

    def suspend(self, suspended: bool) -> None:
        self._suspended = suspended
        if suspended:
            self._lease_end = time.monotonic() + _SUSPENDED_LEASE
            self.send(m.Lease(-1, _SUSPENDED_LEASE))

    def check(self, now: float) -> None:
        """Called often, to notice silence."""
        if self._over or not self._dialled or self._dialling is None:
            return
        silence = now - self.heard
        if silence > self._lease:
            self._lose(f"no answer for {duration(self._lease)}; it is down, frozen or cut off", _LOOK_AFTER_SILENCE)
        # The old link stays open meanwhile: closing it would end an attached job.
        wanted = not self._links or silence > min(5.0, self._lease / 2)
        if wanted and self._dialling.done() and now >= self._next_dial and len(self._links) < _MOST_LINKS:
            self.start()

    def abandon(self) -> None:
        self._over = True
        self.drained.set()
        for task in (*self._tasks, *filter(None, [self._dialling])):
            task.cancel()
        while self._links:
            self._links.pop().close()

    async def release(self) -> None:
        """Let the agent go, and see its ssh session end."""
        self._over = True
        self.send(m.Release())
        if self._links:
            await self._links[-1].wait_ended(2.0 if self.empty else 0.05)
        self.abandon()

    async def _connect(self) -> None:
        try:
            link = await self._dial(self.placement.host, self._plan.python(self.placement.host))
        except DialError as error:
            self._next_dial = time.monotonic() + random.uniform(0.3, 1.0)
            if not self._dialled:
                self._report(Unreachable(self._plan.attempt, self._node, str(error)))
            return
        launch = self._plan.launch
        self._epoch += 1
        self._next_dial = time.monotonic() + min(5.0, self._lease / 2)
        attach = m.Attach(
            version=m.VERSION,
            tag=launch.tag(self._plan.attempt, self.placement.index),
            attempt=self._plan.attempt,
            epoch=self._epoch,
            create=self._create and not self.greeted and m.Stop not in self._wanted,
            attached=launch.attached,
            lease=self._lease,
            grace=launch.spec.grace,
            stop_signal=launch.spec.stop_signal,
            received=self.received,
            stay=bool(launch.scheduler),
        )
        # A Stop goes alone, so that a node that missed its Start does not act on it now.
        orders = [
            order for order in self._wanted.values() if m.Stop not in self._wanted or isinstance(order, m.Stop | m.Kill)
        ]
        link.write(b"".join(map(wire.encode, (attach, *orders, m.Credit(self._credit)))))
        self._links.append(link)
        task = asyncio.create_task(self._listen(link))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if not self._dialled:
            self._dialled, self.heard = True, time.monotonic()
            self._report(Connected(self._plan.attempt, self._node))

    async def _listen(self, link: Channel) -> None:
        decoder = wire.Decoder()
        reason = ""
        try:
            while data := await link.read():
                self.heard = time.monotonic()
                for message in decoder.feed(data):
                    if isinstance(message, m.Hello):
                        self._revision = message.revision
                    self._hear(link, message if self._revision else upgrade.from_revision_0(message))
        except wire.WireError as error:
            reason = f"its connection carried something other than orch's protocol ({error})"
        link.close()
        with suppress(ValueError):
            self._links.remove(link)
        if self._links or self._over:
            return
        if self.empty and (self._plan.launch.attached or self.drained.is_set()):
            self._over = True
            self.drained.set()
        elif self._plan.launch.attached:
            said = "".join(f" ({line})" for line in link.take_stderr()[-1:])
            killed = link.status == m.AGENT_CLOSED
            reason = reason or ("its agent was killed" if killed else f"the connection to it closed{said}")
            self._lose(reason, _LOOK_AFTER_CLOSE)
        self._next_dial = min(self._next_dial, time.monotonic() + (0 if link.status == m.AGENT_CLOSED else 0.2))
        self.check(time.monotonic())

    def _hear(self, link: Channel, message: m.Message) -> None:
        if isinstance(message, m.Output):
            if message.seq <= self.received:
                return
            self.received = message.seq
        elif isinstance(message, m.Beat) and not self._suspended:
            self._lease_end = self.heard + max(self._lease, message.lease)
            self.send(m.Lease(message.clock, self._lease))
        elif isinstance(message, m.Hello):
            self.greeted, self._lost = True, False
            while link in self._links[1:]:
                self._links.pop(0).close()
        elif isinstance(message, m.Refused) and self._links == [link]:
            self._lose(f"its agent refused this coordinator: {message.reason}", 0)
            self._over = True
        self.empty |= isinstance(message, m.Empty | m.Gone)
        self._over |= isinstance(message, m.Gone)
        if isinstance(message, m.Drained | m.Gone):
            self.drained.set()
        if self._lost and isinstance(message, m.Beat):
            self._hear(link, m.Hello(m.VERSION, self._plan.attempt, self._epoch))  # it is back on its old link
        self._report(Heard(self._plan.attempt, self._node, message))

    def _lose(self, reason: str, patience: float) -> None:
        if not self._lost:
            self._lost = True
            self._report(Lost(self._plan.attempt, self._node, reason, self._lease_end, patience))
