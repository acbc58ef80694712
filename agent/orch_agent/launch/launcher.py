"""Carries out the coordinator's launch orders, each once, off the loop."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal

from ..contain import ownership, procs
from ..contain.children import Children
from ..contain.handoffs import HandOffs
from ..loop import Loop
from ..observe import aborts, usage
from ..observe.probeserver import ProbeServer
from ..observe.ranks import Ranks, Spawned
from ..protocol.messages import (
    Blobs,
    Environment,
    Health,
    Inspect,
    Inspected,
    LaunchError,
    LaunchFailed,
    Message,
    Prepare,
    Prepared,
    Preparing,
    Reach,
    Reached,
    Stage,
    Standing,
    Start,
    Started,
    SyncFile,
)
from . import network, prepare, programs, spawn

if TYPE_CHECKING:
    from ..folders.receiver import Receiver
    from ..observe.health import Meter
    from .numa import Home
    from .standbys import Standbys

_HEALTH_EVERY = 15.0
_DELAY = 3.0  # seconds at one stage of preparing, after which the coordinator is told which


class Launcher:
    def __init__(
        self,
        loop: Loop,
        children: Children,
        ranks: Ranks,
        probe_server: ProbeServer,
        tag: int,
        probe_files: dict[str, bytes],
        state: Callable[[Message], None],
    ) -> None:
        self.usage = usage.UsageMeter()
        self.hand_offs = HandOffs()
        self._loop = loop
        self._children = children
        self._ranks = ranks
        self._probe_server = probe_server
        self._tag = tag
        self._probe_files = probe_files
        self._state = state
        self._obeyed: set[tuple[type, bool]] = set()
        self._standby_prepare: Prepare | None = None
        self._standbys: Standbys | None = None
        self._meter: Meter | None = None
        self._next_reading = float("inf")
        self._ready: prepare.Ready | None = None
        self._port: network.MasterPort | None = None
        self._receiver: Receiver | None = None
        self._stage: tuple[Preparing, float] | None = None  # and since when
        self._mentioned: Preparing | None = None

    def obey(self, order: Message) -> None:
        if isinstance(order, Blobs) and self._receiver:
            self._receiver.deliver(order)
        standby = isinstance(order, (Prepare, Start)) and order.standby
        if (type(order), standby) in self._obeyed or self._children.closed:
            return
        if not isinstance(order, Reach):  # a new coordinator may ask about a new port
            self._obeyed.add((type(order), standby))
        if isinstance(order, Prepare) and standby:
            self._standby_prepare = order  # its Start follows at once
        elif isinstance(order, Prepare):
            self._work("setup", partial(self._prepare, order))
        elif isinstance(order, Reach):
            self._work("port", lambda: Reached(network.reach(*order)))
        elif isinstance(order, Inspect):
            self._work("setup", partial(self._inspect, order))
        elif isinstance(order, Start) and standby and self._standby_prepare:
            self._work("standby", partial(self._stand_by, self._standby_prepare, order), stay=True)
        elif isinstance(order, Start) and self._ready:
            if self._port:
                self._port.free(self._loop)
            self._work("start", partial(self._start, order, self._ready), stay=True)

    def abandon(self) -> None:
        self._children.close()
        if self._receiver:
            self._receiver.deliver(None)

    @property
    def syncing(self) -> bool:
        stage = self._stage
        return bool(stage and stage[0].stage == "sync")

    def tick(self, now: float) -> None:
        stage = self._stage
        if stage and now - stage[1] > _DELAY and stage[0] != self._mentioned:
            self._mentioned = stage[0]
            self._state(stage[0])
        if self._standbys:
            self._standbys.watch_memory()
        if now >= self._next_reading and not self._children.closed:
            self._read_health("run")

    def _enter(self, stage: Stage, subject: str = "") -> None:
        self._stage = Preparing(stage, subject), time.monotonic()

    def _work(self, topic: str, task: Callable[[], Message], stay: bool = False) -> None:
        def run() -> None:
            try:
                result = task()
            except LaunchError as error:
                result = LaunchFailed(*error.args)
            except Exception as error:
                result = LaunchFailed(topic, f"{topic} failed: {error}")
            if topic == "standby" and isinstance(result, LaunchFailed):  # which must not fail the attempt to come
                result = Standing("unusable", result.message)
            self._stage = None
            if not self._children.closed:
                self._loop.call(lambda: self._state(result))

        self._loop.in_thread(run, stay)

    def _make_ready(self, order: Prepare) -> tuple[prepare.Ready, str]:
        workdir, warning = order.workdir, ""
        if order.sync:
            from ..folders.receiver import Receiver

            self._enter("sync")
            self._receiver = Receiver(self._children, self._state_later)
            files = [SyncFile(*entry) for entry in order.sync["files"]]
            workdir, warning = self._receiver.unpack(order.sync["job"], order.sync["folder"], files)
        return prepare.prepare(order, workdir, self._children, self._enter), warning

    def _state_later(self, fact: Message) -> None:
        """From a worker thread."""
        self._loop.call(lambda: self._state(fact))

    def _prepare(self, order: Prepare) -> Prepared:
        ready, warning = self._make_ready(order)
        self._ready, smi = ready, programs.which("nvidia-smi", ready.env, "/")
        if smi or os.path.isdir("/sys/class/infiniband"):
            from ..observe.health import Meter

            self._meter = Meter(smi, ready.env, list(ready.devices), self._children)
            if order.gate is not None:
                self._state_later(Health("gate", self._meter.read_once_free(order.gate, self._wait_for_memory)))
        if order.listen < 0:
            return Prepared(ready.workdir, [], 0, "", warning)
        port = self._port = network.MasterPort(order.listen, order.preferred_port)
        self._loop.call(lambda: port.serve(self._loop))
        return Prepared(ready.workdir, network.candidates(), port.number, port.word, warning)

    def _wait_for_memory(self, gpus: str) -> None:
        if not self._stage or self._stage[0].stage != "memory":
            self._enter("memory", gpus)

    def _read_health(self, moment: Literal["launch", "run"]) -> None:
        meter, self._next_reading = self._meter, float("inf")
        if meter is None:
            return

        def read() -> None:
            readings = meter.read(_HEALTH_EVERY)
            if not self._children.closed:
                self._state_later(Health(moment, readings))
            self._next_reading = time.monotonic() + _HEALTH_EVERY * (20 if readings["silent"] else 1)

        self._loop.in_thread(read)

    def _inspect(self, order: Inspect) -> Inspected:
        from .inspection import inspect

        return Inspected(
            inspect(self._ready or prepare.Ready("/", "", [], dict(os.environ)), self._children, order.counted)
        )

    def _commands(self, order: Start, ready: prepare.Ready) -> tuple[list[spawn.RankCommand], str]:
        """With the reason, if they cannot be bound."""
        ready.env[ownership.VARIABLE] = str(self._tag)
        if order.probe and self._probe_files:
            self._probe_server.folder = ownership.make_scratch(self._tag, self._probe_files)
        self._probe_files.clear()
        probe = (self._probe_server.folder, self._probe_server.name) if self._probe_server.folder else None
        homes: list[Home] = []
        unbound = ""
        if order.numa:
            from . import numa

            homes, unbound = numa.homes(ready, len(order.ranks), self._children)
        return list(spawn.commands(order, ready, probe, homes)), unbound

    def _stand_by(self, preparation: Prepare, order: Start) -> Standing:
        from .standbys import Standbys

        ready, _ = self._make_ready(preparation)
        commands, _ = self._commands(order, ready)
        standbys = self._standbys = Standbys(self._loop, self._state)
        standbys.admit(len(commands))
        if not self._probe_server.folder:  # without the probe, nothing would hold the script back
            standbys.cold = "no temporary folder has room for the probe"
        program = f"\n{ready.argv[-1]}" if ready.argv[-2] == "-m" else f"{ready.argv[-1]}\n"
        for local, command in enumerate(commands):
            standbys.add(local, command.argv, partial(command.start, self._children), program)
        return Standing("unusable", standbys.cold) if standbys.cold else Standing("importing")

    def _start(self, order: Start, ready: prepare.Ready) -> Started:
        self._loop.call(partial(self._read_health, "launch"))
        self._probe_server.redactor.learn(ready.env)
        self._ranks.survives_errors = not aborts.tears_down(ready.env)
        if order.warm:
            self._state_later(Environment(dict(ready.env), ready.python))
        commands, unbound = self._commands(order, ready)
        pids, standbys = [], self._standbys
        for local, command in enumerate(commands):
            spawned = standbys.call(local, command.argv, command.env) if standbys else None
            spawned = spawned._replace(rank=command.rank) if spawned else command.start(self._children, {}, ())
            pids.append(spawned.pid)
            self._loop.call(partial(self._adopt, spawned, command.argv, ready.python))
        self._watch_gpus(ready)
        procs.trim_memory()
        started = Started(pids, order.master, int(order.ranks[0].variables["MASTER_PORT"]), unbound)
        if not standbys:
            return started
        self._loop.call(standbys.dismiss)
        return started._replace(warm=standbys.used, cold=standbys.cold)

    def _adopt(self, spawned: Spawned, argv: list[str], python: str) -> None:
        self.hand_offs.started(spawned.rank, argv, argv[0] != python, time.monotonic())
        self._ranks.add(spawned)
        self._children.watch(spawned.pid, partial(self._ranks.exited, spawned.rank))

    def _watch_gpus(self, ready: prepare.Ready) -> None:
        program = programs.which("nvidia-smi", ready.env, "/")
        if not program:
            return
        self.usage.devices = list(ready.devices)
        readings, end = os.pipe()

        def read() -> None:
            data = os.read(readings, 65536)
            self.usage.read_gpus(data.decode(errors="replace"))
            if not data:
                self._loop.forget(readings)

        try:
            self._children.start([program, *usage.GPU_QUERY], ready.env, helper=True, stdout=end)
        except OSError:
            return  # charts are not worth a job
        finally:
            os.close(end)
        self._loop.call(lambda: self._loop.watch(readings, read))
