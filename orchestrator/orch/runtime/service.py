"""What the REST API serves: the jobs of one coordinator, and for a standing server the store and the pool too."""

import asyncio
import os
import time
import traceback
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orch.concurrency.spool import in_thread
from orch.inputs import submission
from orch.machines import restart
from orch.machines.events import Cancel, Force
from orch.machines.pool import Pool, Request
from orch.model.cause import CANCELLED
from orch.model.hosts import Host, host_to_json
from orch.model.launch import Launch
from orch.model.report import FINISHED, Report
from orch.model.spec import JobSpec
from orch.model.text import InputError
from orch.store.catalog import Catalog, Entry, NoSuchJob, summarize
from orch.store.files import FORMAT
from orch.store.folder import JOB_ID, DamagedJob, JobFolder
from orch.store.home import Home
from orch.transport.channel import Dial
from orch.transport.dialer import Dialer
from orch.transport.dialled import Switchboard

from .runner import Runner


def with_snapshot(launch: Launch, home: Home) -> Launch:
    if not launch.spec.sync:
        return launch
    from orch.store import snapshot

    return snapshot.with_snapshot(launch, home)


def describe(folder: JobFolder, launch: Launch) -> None:
    """Store the job as it was asked for, without what may be secret."""
    hidden: Any = {"env": True, "setup": True, "notify": True, "hosts": {"__all__": {"env", "setup"}}}
    folder.write("spec", {"format": FORMAT, "job": launch.spec.model_dump(exclude=hidden)})


class Jobs:
    """The jobs that run in this process. Inside `orch submit` there is one, and nothing else is visible."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.runners: dict[str, Runner] = {}

    def find(self, job_id: str) -> JobFolder:
        if job_id not in self.runners:
            raise NoSuchJob("there is no such job here")
        return self.home.job(job_id)

    def report(self, job_id: str) -> Report:
        runner = self.runners.get(job_id)
        if runner is None:
            return self.find(job_id).report()
        report = runner.report()
        # Not finished for callers until its output is stored and its agents are gone.
        closing = runner.job.finished and not runner.ended.is_set()
        return report | {"state": "stopping", "exit_code": None} if closing else report

    def page(self, offset: int, limit: int, state: str | None) -> tuple[list[Entry], int]:
        entries = [summarize(self.report(job)) for job in self.runners]
        entries = [entry for entry in entries if state in (None, entry.state)]
        return entries[offset : offset + limit], len(entries)

    def counts(self) -> Mapping[str, int]:
        return {runner.job.state: 1 for runner in self.runners.values()}

    async def cancel(self, runner: Runner, force: bool) -> None:
        runner.step(Cancel(CANCELLED, "cancelled on request"))
        if force:
            runner.step(Force())
        runner.save()
        await runner.journal.saved(1)  # a cancel that was acknowledged survives the server

    def nodes(self) -> list[dict[str, Any]]:
        rows: dict[str, dict[str, Any]] = {}

        def row(name: str) -> dict[str, Any]:
            return rows.setdefault(
                name, {"host": name, "slots": None, "used": 0, "jobs": [], "health": "ok", "reason": None}
            )

        self._add_known_nodes(row)
        for job_id, runner in self.runners.items():
            for session in runner.sessions if not runner.job.finished else ():
                found = row(session.placement.host.name)
                found["used"] += len(session.placement.host.slots)
                found["jobs"].append(job_id)
                if session.greeted and session.silence > 5:
                    found |= {"health": "silent", "reason": f"no answer for {session.silence:.0f} s"}
        return list(rows.values())

    def _add_known_nodes(self, row: Callable[[str], dict[str, Any]]) -> None:
        pass


class Service(Jobs):
    """The standing server."""

    def __init__(
        self, home: Home, pool: Sequence[Host], say: Callable[[str], object], dial: Dial | None = None
    ) -> None:
        super().__init__(home)
        self.pool = Pool(pool)
        self.switchboard = Switchboard(set(home.hosts("agents")), lambda name: home.remember("agents", name))
        self._catalog = Catalog(home)
        self._say = say
        self._dial = dial
        self._tasks: set[asyncio.Task[None]] = set()

    def adopt(self) -> None:
        """Take over the jobs of an earlier server, oldest first."""
        self._catalog.refresh()
        for problem in self._catalog.damaged.values():
            self._say(problem)
        for entry in reversed(self._catalog.page(state="unknown")[0]):
            folder = self.home.job(entry.id)
            try:
                state = folder.read_state()
                if state["resume"] and state["report"]["state"] not in FINISHED and folder.own():
                    self._resume(folder, state)
            except (DamagedJob, KeyError, TypeError, ValueError, IndexError, AttributeError, OSError):
                self.runners.pop(entry.id, None)
                folder.disown()
                self._say(f"job {entry.id} is damaged and was not adopted; its nodes stop it when their lease ends")
        self._admit()

    async def submit(
        self, spec: JobSpec, request: Request, environ: Mapping[str, str] | None, folder: str | None
    ) -> Report:
        self.pool.check(request)

        def prepare() -> tuple[Launch, JobFolder]:
            pool = list(self.pool.hosts.values())
            hosts = request.hosts or pool[: request.nodes]
            anchored = submission.anchor(spec, folder or os.getcwd())
            launch = submission.resolve(anchored, hosts, os.environ if environ is None else environ, attached=False)
            launch = with_snapshot(launch, self.home)
            stored = self.home.job(launch.id)
            try:
                stored.create()
                describe(stored, launch)
                stored.write("launch", {"format": FORMAT, "launch": launch.to_json(() if request.hosts else pool)})
            except OSError as error:
                stored.disown()
                stored.remove()
                raise InputError(f"the server cannot store the job in {self.home.jobs}: {error.strerror}") from None
            return launch, stored

        launch, stored = await in_thread(prepare)
        runner = self._runner(launch)
        runner.request = {
            "nodes": request.nodes,
            "hosts": list(map(host_to_json, request.hosts)),
            "exact": request.exact,
        }
        runner.save()
        self._spawn(self._run(runner, stored))
        self.pool.enqueue(launch.id, request)
        self._admit()
        await runner.journal.saved()
        return self.report(launch.id)

    def find(self, job_id: str) -> JobFolder:
        folder = self.home.job(job_id)
        if job_id not in self.runners and not (JOB_ID.fullmatch(job_id) and folder.path.is_dir()):
            raise NoSuchJob("there is no such job; GET /api/v1/jobs lists them")
        return folder

    def page(self, offset: int, limit: int, state: str | None) -> tuple[list[Entry], int]:
        self._refresh()
        return self._catalog.page(offset, limit, state)

    def counts(self) -> Mapping[str, int]:
        self._refresh()
        return self._catalog.counts

    def _refresh(self) -> None:
        self._catalog.refresh(skip=frozenset(self.runners))

    def _add_known_nodes(self, row: Callable[[str], dict[str, Any]]) -> None:
        for name, host in self.pool.hosts.items():
            row(name).update(slots=len(host.slots), health="ok" if self.pool.booked[name] else "idle")
        for name in self.switchboard.known:
            online = name in self.switchboard.lines
            row(name).update(health="ok" if online else "offline")
            row(name).update(reason=None if online else "its `orch agent` is not connected")
        for name, record in self.home.hosts("bad-nodes").items():
            row(name).update(health="bad", reason=record.get("reason"))

    def _runner(self, launch: Launch) -> Runner:
        runner = self.runners[launch.id] = Runner(launch, self.home, self._dial or Dialer(launch, self.switchboard))
        runner.on_saved = lambda report: self._catalog.put(summarize(report))
        return runner

    def _resume(self, folder: JobFolder, state: dict[str, Any]) -> None:
        runner = self._runner(Launch.from_json(folder.read("launch")["launch"]))
        runner.resume(state)
        if runner.job.queued:
            wanted = runner.request
            request = Request(wanted["nodes"], [Host(**host) for host in wanted["hosts"]], wanted["exact"])
            try:
                self.pool.check(request)
                self.pool.enqueue(folder.id, request)
            except InputError as error:
                runner.step(Cancel(CANCELLED, f"the server came back with another pool: {error}"))
        else:
            self.pool.hold(folder.id, [*runner.job.attempt.plan.hosts, *runner.job.spares])
        self._spawn(self._run(runner, folder))
        self._say(f"adopted job {folder.id}")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _admit(self) -> None:
        bad = self.home.hosts("bad-nodes")
        for job_id, hosts in self.pool.admit(bad):
            runner = self.runners[job_id]
            launch, notes = restart.avoid_bad_nodes(replace(runner.job.launch, hosts=hosts), bad)
            runner.begin(launch)
            for note in notes:
                runner.warn("warning", note)

    async def _run(self, runner: Runner, folder: JobFolder) -> None:
        try:
            report = await runner.run()
        except Exception as error:
            # As if its coordinator had died: the job shows as unknown, and its nodes stop it when the lease ends.
            self._say(f"job {folder.id} was dropped by a fault in orch:\n{''.join(traceback.format_exception(error))}")
            del self.runners[folder.id]
            folder.disown()
            await asyncio.sleep(runner.job.launch.lease + runner.job.launch.spec.grace)
            self.pool.release(folder.id)
            self._admit()
            return
        self._say(f"job {folder.id} {report['state']}" + (f": {report['cause']['message']}" if report["cause"] else ""))
        attempt = runner.job.attempt
        unclean = [node.placement.host.name for node in attempt.nodes if node.cleanup == "unreachable"]
        self.pool.release(folder.id, keep=unclean)
        if runner.journal.is_current:  # on a full disk, this is the only record of the result
            del self.runners[folder.id]
            folder.disown()
        self._admit()
        # A silent node's slots are free only when its ranks must have stopped.
        await asyncio.gather(asyncio.sleep(attempt.fenced_at() - time.monotonic()), runner.finish_notifying(60))
        self.pool.release(folder.id)
        self._admit()
