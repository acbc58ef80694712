"""Runs one job: feeds the job machine, and does what it asks."""

import asyncio
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

from orch.concurrency.spool import in_thread
from orch.diagnose.stacks import StackGroup
from orch.machines import events as e
from orch.machines import report as reports
from orch.machines.attempt import Phase
from orch.machines.job import Job
from orch.model.cause import Cause
from orch.model.launch import Launch
from orch.model.report import LogEvent, Report
from orch.model.text import printable
from orch.store.home import Home
from orch.store.journal import Journal
from orch.transport.channel import Dial
from orch_agent.protocol import messages as m

from .alerts import Notifier
from .hangs import HangDetector
from .samples import Samples
from .session import Session
from .terminal import Terminal

_TICK = 0.1
_OWN_STALL = 1.0
_NOTIFIED = {"failed": "failure", "succeeded": "success", "restart": "restart", "stall": "stall", "deadlock": "stall"}
_FACTS = (m.Hello, m.Prepared, m.Reached, m.Started, m.LaunchFailed, m.Outcome, m.Stopping, m.Empty, m.Gone)
_EPOCHS_PER_SERVER = 1 << 32


class Runner:
    def __init__(self, launch: Launch, home: Home, dial: Dial, terminal: Terminal | None = None) -> None:
        self.job = Job(launch)
        self.sessions: list[Session] = []
        self.samples = Samples()
        self.on_event: Callable[[LogEvent], object] = lambda event: None
        self.on_saved: Callable[[Report], object] = lambda report: None
        self.ended = asyncio.Event()
        self.extras: dict[str, Any] = {"created": time.time(), "started": None, "ended": None, "warnings": []}
        self.journal = Journal(home.job(launch.id), launch, self._complain)
        self.request: dict[str, Any] = {}  # what a queued job waits for
        self._home = home
        self._dial = dial
        self._terminal = terminal
        self._notifier = Notifier(launch, self._complain)
        self._watchdog: HangDetector | None = None
        self._watching: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._wake = asyncio.Event()
        self._retiring: list[Session] = []  # the previous attempt's
        self._incarnation = 0
        self._saved_as: object = None
        self._save_at: float | None = None

    def report(self) -> Report:
        return reports.build(self.job, reports.Record(**self.extras, coordinator=socket.gethostname()))

    def begin(self, launch: Launch) -> None:
        self.extras["started"] = time.time()
        self._obey(self.job.begin(launch, time.monotonic()))

    def resume(self, state: dict[str, Any]) -> None:
        self.extras = {key: state["report"].get(key, value) for key, value in self.extras.items()}
        self._incarnation = state["resume"]["incarnation"] + 1
        self.request = state["resume"]["request"]
        if state["report"]["state"] != "queued":
            self._obey(self.job.resume(state["resume"], max(time.time() - state["saved"], 0), time.monotonic()))

    def step(self, event: e.Event) -> None:
        self._obey(self.job.step(event, time.monotonic()))

    def signal(self, name: str) -> None:
        self.note("signal", f"passing SIG{name} to the ranks")
        for session in self.sessions:
            session.send(m.Signal(name))

    async def stacks(self) -> list[StackGroup]:
        return await self._watchdog.stacks() if self._watchdog else []

    async def run(self) -> Report:
        """Until the job has ended, its result is stored and its agents are gone."""
        self.save()
        try:
            await self._tick_until_finished()
            await self._release(self.sessions)
            folder, points = self.journal.folder, self.samples.points
            if points:
                self.journal.record(lambda: folder.write("samples", points))
            await self.journal.finish()
            self.ended.set()
        finally:
            for session in (*self._retiring, *self.sessions):
                session.abandon()
            for task in self._tasks:
                task.cancel()
        return self.report()

    async def finish_notifying(self, limit: float) -> None:
        """Alerts go out after the result is stored, so the report is stored again if one could not be delivered."""
        await self._notifier.close(limit)
        if self._save_at is not None:
            self.save(final=True)
        await self.journal.close()

    def note(self, kind: str, message: str, host: str = "") -> None:
        self.on_event(self.journal.event(kind, message, self.job.attempt.plan.attempt, host))
        if kind in _NOTIFIED:
            self._notifier.tell(_NOTIFIED[kind], printable(message), self.report)

    def warn(self, kind: str, message: str, cause: Cause | None = None) -> None:
        advice = f". {cause.next_step}" if cause else ""
        warning = {"kind": kind, "time": time.time(), "message": printable(message + advice)}
        self.extras["warnings"] = [*self.extras["warnings"][-19:], warning]
        self.note(kind, message + advice)
        self._save_at = 0

    def save(self, final: bool = False) -> None:
        """The result is stored only after the last output, so whoever sees a finished job finds its logs whole."""
        if self.job.finished and not final:
            return
        resume = None
        if not self.job.launch.attached and not final:
            resume = self.job.checkpoint(time.monotonic()) | {"incarnation": self._incarnation, "request": self.request}
        report = self.report()
        self.journal.save(report, resume)
        self.on_saved(report)
        self._save_at = None

    def _complain(self, problem: str) -> None:
        self.warn("warning", problem)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _tick_until_finished(self) -> None:
        last = time.monotonic()
        while not self.job.finished:
            timer = asyncio.get_running_loop().call_later(_TICK, self._wake.set)
            await self._wake.wait()
            self._wake.clear()
            timer.cancel()
            now = time.monotonic()
            if now - last > _OWN_STALL and not self.job.finished:
                # We were stopped or starved, so the silence may be ours: read the sockets before judging anyone.
                for session in self.sessions:
                    session.heard = min(now, session.heard + now - last)
                await asyncio.sleep(0.3)
            last = now = time.monotonic()
            disk_hangs = self._disk_hangs
            for session in self.sessions:
                session.check(now)
                if disk_hangs:
                    session.credit(session.received)
            self.step(e.Tick())
            if self._watchdog and self.job.state == "running":
                self.samples.take(now, self._watchdog.tracker.collectives)
            if self._save_at is not None and now >= self._save_at:
                self.save()

    def _obey(self, commands: list[e.Command]) -> None:
        job = self.job
        if job.finished and not self.extras["ended"]:
            self.extras["ended"] = time.time()
            self._wake.set()
        durable = []
        for command in commands:
            if isinstance(command, e.Send) and command.durable and not job.launch.attached:
                durable.append((self.sessions[command.node], command.message))
            elif isinstance(command, e.Send):
                self.sessions[command.node].send(command.message)
            elif isinstance(command, e.Open):
                self._open(command)
            elif isinstance(command, e.Abandon):
                self.sessions[command.node].abandon()
            elif isinstance(command, e.Note):
                self.note(command.kind, command.message, command.host)
            elif isinstance(command, e.Warn):
                self.warn(command.kind, command.message)
            else:
                self._remember(command)
        stage = job.state, job.attempt.plan.attempt, job.attempt.master, bool(job.attempt.cause)
        if stage != self._saved_as:
            self._saved_as = stage
            self._enter(job.state)
            self.save()
        if durable:
            self._spawn(self._send_once_saved(durable))

    def _enter(self, state: str) -> None:
        if self._terminal:
            self._terminal.hurry = state not in ("starting", "running")
        if self._watching:
            self._watching.cancel()
        if self._watchdog and state == "running":
            self._watching = self._spawn(self._watchdog.run())
        elif self._watchdog:
            self._watchdog.sum_up()

    def _remember(self, bad: e.BadNode) -> None:
        reason, job_id = printable(bad.reason), self.job.launch.id
        self.journal.record(lambda: self._home.remember("bad-nodes", bad.host, reason=reason, job=job_id))

    async def _send_once_saved(self, orders: list[tuple[Session, m.Message]]) -> None:
        await self.journal.saved()
        for session, message in orders:
            session.send(message)

    def _open(self, command: e.Open) -> None:
        plan, self._retiring = command.plan, self.sessions
        epoch = self._incarnation * _EPOCHS_PER_SERVER
        sessions: list[Session] = []

        def hear(event: e.NodeEvent) -> None:
            self._hear(event, sessions[event.node], watchdog)

        def keep(stacks: list[StackGroup]) -> None:
            self.journal.record(lambda: self.journal.folder.write("stacks", stacks))

        async def connect() -> None:
            await self._release(self._retiring)
            if not plan.launch.attached:
                await self.journal.saved()  # a later server must know of this attempt, and use higher epochs
            stored = await self.journal.open_logs(plan.attempt, recover=not command.create)
            for node, session in enumerate(sessions):
                session.received = stored.get(node, 0)
                session.credit(session.received)
                session.start()

        sessions += (
            Session(plan, node, self._dial, hear, epoch, command.create) for node in range(len(plan.placements))
        )
        self.sessions = sessions
        watchdog = self._watchdog = HangDetector(plan, sessions, self.warn, self.step, keep)
        self._spawn(connect())

    def _hear(self, event: e.NodeEvent, session: Session, watchdog: HangDetector) -> None:
        message = event.message if isinstance(event, e.Heard) else None
        if isinstance(message, m.Output):
            self._take_output(event.node, session, message)
            return
        if message is not None:
            watchdog.hear(event.node, message)
        if isinstance(message, m.Beat):
            self.samples.hear(event.node, message.usage)
        elif isinstance(message, m.Want) and self.job.attempt.phase == Phase.PREPARE:
            self._spawn(self._supply(session, message))
        elif message is None or isinstance(message, _FACTS):
            self._save_at = self._save_at or time.monotonic() + 0.3 + len(self.sessions) / 1000
            self.step(event)

    @property
    def _disk_hangs(self) -> bool:
        return self.journal.output_is_stuck and not (self._terminal and self._terminal.is_slow)

    def _take_output(self, node: int, session: Session, chunk: m.Output) -> None:
        terminal, loop = self._terminal, asyncio.get_running_loop()

        def credit() -> None:
            if terminal:
                terminal.wait_for_room()
            if not loop.is_closed():
                loop.call_soon_threadsafe(session.credit, chunk.seq)

        if terminal:
            terminal.show(chunk.rank, session.placement.host.name, chunk.stream, chunk.data)
        self.journal.output(node, chunk, credit)

    async def _supply(self, session: Session, want: m.Want) -> None:
        def read() -> bytes:
            pieces = []
            for digest, offset, length in want.pieces:
                try:
                    with open(self.journal.folder.path / "snapshot" / f"{int(digest, 16):064x}", "rb") as file:
                        file.seek(offset)
                        pieces.append(file.read(length))
                except (OSError, ValueError):
                    break  # the node notices, and fails the launch
            return b"".join(pieces)

        session.send(m.Blobs(want.request, await in_thread(read)))

    async def _release(self, sessions: list[Session]) -> None:
        """Take the last output, store the state, and only then let the agents go: until then they are the record."""
        seen, moved = -1, time.monotonic()
        while any(session.empty and not session.drained.is_set() for session in sessions):
            now, total = time.monotonic(), sum(session.received for session in sessions)
            seen, moved = total, now if total != seen else moved
            if now - moved > 3:
                break
            for session in sessions if self._disk_hangs else ():
                session.credit(session.received)
            await asyncio.sleep(0.002)
        await self.journal.stored()
        if sessions is self.sessions:
            self.save(final=True)
        if not self.job.launch.attached:
            await self.journal.saved()
        await asyncio.gather(*(session.release() for session in sessions))
