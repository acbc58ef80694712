"""`restart.warm`: the next attempt's agents, started early, each with a standby for every rank.

They have sessions of their own, so nothing that happens to them can touch the running attempt. When the restart comes,
that attempt's links take their agents over by a higher epoch, as a new server's would.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from orch.concurrency.tasks import Tasks
from orch.machines import events as e
from orch.machines.session import Agent, Network, Session, Stage
from orch.model import timeouts
from orch.model.hosts import Host
from orch.model.plan import Plan
from orch.model.text import fold_hosts
from orch_agent.protocol import messages as m

from . import debuglog
from .connection import Connection
from .scope import AttemptScope, Owner


def unsuitable(plan: Plan) -> str:
    spec = plan.launch.spec
    if spec.command or spec.per_node:
        return "only a `script` or `module` that is not `per_node` can have standbys"
    return "" if spec.probe else "standbys need the probe"


class Standbys:
    def __init__(self, running: Plan, epoch: int, owner: Owner, note: Callable[[str, str], None]) -> None:
        self.attempt = running.attempt + 1
        self._running = running
        self._epoch = epoch
        self._owner = owner
        self._note = note
        self._tasks = Tasks(lambda error: owner.journal.debug(debuglog.fault(error)))
        self._connections: dict[str, Connection] = {}
        self._importing: set[str] = set()
        self._ready: list[str] = []
        self._said: set[str] = set()

    def start(self, spares: Sequence[Host], environments: Mapping[int, m.Environment], master: str) -> None:
        hosts, launch = self._running.hosts, self._running.launch
        if problem := unsuitable(self._running):
            for host in (*hosts, *spares):
                self._fail(host.name, problem)
            return
        plan = Plan(launch, hosts, self.attempt, warm=(host.name for host in hosts))
        for node in range(len(hosts)):
            if node in environments:
                self._start(plan, node, environments[node], master)
        for spare in spares:  # as a guess, each takes the last node's place
            guess = replace(spare, slots=spare.slots[: len(hosts[-1].slots)])
            self._start(
                Plan(launch, (*hosts[:-1], guess), self.attempt, warm=[spare.name]), len(hosts) - 1, None, master
            )

    def tick(self, now: float, scope: AttemptScope) -> None:
        for connection in scope.connections if scope.plan.attempt == self.attempt else ():
            name = connection.placement.host.name
            if name in scope.plan.warm and name in self._connections and connection.session.agent > Agent.UNSEEN:
                self._connections.pop(name).abandon()
        for connection in list(self._connections.values()):
            connection.tick(now)

    def find_earlier(self, spares: Sequence[Host]) -> None:
        """Link to those that an earlier server may have left, so that `close` ends them."""
        running = self._running
        for host in (*running.hosts, *spares):
            for attempt in range(max(running.attempt + (host.name in running.warm), 2), self.attempt + 1):
                plan = Plan(running.launch, [host], attempt, warm=[host.name])
                connection = self._connect(plan, 0, False, lambda event: None)
                self._connections[f"{host.name} {attempt}"] = connection
                connection.start()

    async def close(self) -> None:
        """End those that no attempt has taken over."""
        unconfirmed = []

        async def end(connection: Connection) -> None:
            session, deadline = connection.session, time.monotonic() + m.KILL_WAIT + timeouts.REPLY
            connection.send(m.Stop())
            connection.send(m.Kill())
            while session.stage == Stage.LINKED and session.agent < Agent.EMPTY and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
                connection.tick(time.monotonic())
            if session.stage in (Stage.LINKED, Stage.LOST) and session.agent < Agent.EMPTY:
                unconfirmed.append(connection.placement.host.name)
            await connection.release()

        self._importing.clear()
        connections, self._connections = self._connections, {}
        try:
            await asyncio.gather(*map(end, connections.values()))
        finally:
            self._connections = connections
            self.abandon()
        if unconfirmed:
            hosts = fold_hosts(sorted(set(unconfirmed)))
            self._owner.warn("standby", f"any standbys on {hosts} are out of reach, and end with their lease", None)

    def abandon(self) -> None:
        while self._connections:
            self._connections.popitem()[1].abandon()
        self._tasks.cancel()

    def excuse(self, seconds: float, now: float) -> None:
        for connection in self._connections.values():
            connection.session.excuse(seconds, now)

    def suspend(self, suspended: bool) -> None:
        for connection in self._connections.values():
            (connection.session.suspend if suspended else connection.session.resume)(time.monotonic())
            connection.act()

    def _connect(self, plan: Plan, node: int, create: bool, hear: Callable[[e.NodeEvent], None]) -> Connection:
        session = Session(plan, node, Network(""), self._epoch, create, time.monotonic())
        return Connection(session, plan.python(session.placement.host), self._owner.dial, self._tasks, hear)

    def _start(self, plan: Plan, node: int, environment: m.Environment | None, master: str) -> None:
        placement, name = plan.placements[node], plan.placements[node].host.name
        prepare = plan.prepare(placement)._replace(standby=True, listen=-1)
        if environment:
            steps = [m.EnvStep("replace", environment.variables)]
            prepare = prepare._replace(steps=steps, python=environment.python, devices="keep", setup_decides=False)
        connection = self._connections[name] = self._connect(plan, node, True, partial(self._hear, name))
        self._importing.add(name)
        connection.send(prepare)
        connection.send(plan.start(placement, master, plan.launch.spec.master_port or 0)._replace(standby=True))
        connection.start()

    def _hear(self, name: str, event: e.NodeEvent) -> None:
        message = event.message if isinstance(event, e.Heard) else None
        if name not in self._connections or name in self._said:
            return
        if isinstance(message, m.Want):
            self._tasks.spawn(self._supply(self._connections[name], message))
        elif isinstance(message, m.Standing) and not message.problem:
            self._owner.step(e.StandbyNews(self.attempt, name, ""))
            if message.state == "ready" and name in self._importing:
                self._ready.append(name)
                self._done(name)
        elif isinstance(message, m.Standing):
            self._fail(name, message.problem)
        elif isinstance(event, e.Unreachable | e.Lost):
            self._fail(name, event.reason, lost=True)
        elif isinstance(message, m.Stopping | m.Gone):
            self._fail(name, "the agent of its standbys has ended", lost=True)

    def _fail(self, name: str, problem: str, lost: bool = False) -> None:
        """The loss of a node is the running attempt's to tell."""
        self._owner.step(e.StandbyNews(self.attempt, name, problem))
        if problem not in self._said and not lost:
            self._owner.warn("cold", f"{name} has no standbys, so a restart would be cold: {problem}", None)
        self._said |= {name, problem}
        self._done(name)

    def _done(self, name: str) -> None:
        if name in self._importing:
            self._importing.remove(name)
            if not self._importing and self._ready:
                self._note("standby", f"standbys are ready on {fold_hosts(self._ready)}")

    async def _supply(self, connection: Connection, want: m.Want) -> None:
        connection.send(m.Blobs(want.request, await self._owner.journal.read_snapshot(want.pieces)))
