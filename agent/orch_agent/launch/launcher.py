"""Carries out the coordinator's launch orders, each once, off the loop."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ..contain import ownership, procs
from ..contain.children import Children
from ..contain.handoffs import HandOffs
from ..loop import Loop
from ..observe import aborts, usage
from ..observe.probeserver import ProbeServer
from ..observe.ranks import Ranks, Spawned
from ..protocol.messages import (
    Blobs,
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
    Start,
    Started,
    SyncFile,
)
from . import environment, network, prepare, programs, spawn

if TYPE_CHECKING:
    from ..folders.receiver import Receiver
    from .numa import Home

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
        self._obeyed: set[type] = set()
        self._ready: prepare.Ready | None = None
        self._port: network.MasterPort | None = None
        self._receiver: Receiver | None = None
        self._stage: tuple[Preparing, float] | None = None  # and since when
        self._mentioned: Preparing | None = None

    def obey(self, order: Message) -> None:
        if isinstance(order, Blobs) and self._receiver:
            self._receiver.deliver(order)
        if type(order) in self._obeyed or self._children.closed:
            return
        if not isinstance(order, Reach):  # a new coordinator may ask about a new port
            self._obeyed.add(type(order))
        if isinstance(order, Prepare):
            self._work("setup", partial(self._prepare, order))
        elif isinstance(order, Reach):
            self._work("port", lambda: Reached(network.reach(*order)))
        elif isinstance(order, Inspect):
            self._work("setup", partial(self._inspect, order))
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

    def mention_delay(self, now: float) -> None:
        stage = self._stage
        if stage and now - stage[1] > _DELAY and stage[0] != self._mentioned:
            self._mentioned = stage[0]
            self._state(stage[0])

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
            self._stage = None
            if not self._children.closed:
                self._loop.call(lambda: self._state(result))

        self._loop.in_thread(run, stay)

    def _prepare(self, order: Prepare) -> Prepared:
        workdir, warning = order.workdir, ""
        if order.sync:
            from ..folders.receiver import Receiver

            self._enter("sync")
            self._receiver = Receiver(self._children, lambda want: self._loop.call(lambda: self._state(want)))
            files = [SyncFile(*entry) for entry in order.sync["files"]]
            workdir, warning = self._receiver.unpack(order.sync["job"], order.sync["folder"], files)
        self._ready = prepare.prepare(order, workdir, self._children, self._enter)
        if order.listen < 0:
            return Prepared(self._ready.workdir, [], 0, "", warning)
        port = self._port = network.MasterPort(order.listen, order.preferred_port)
        self._loop.call(lambda: port.serve(self._loop))
        return Prepared(self._ready.workdir, network.candidates(), port.number, port.word, warning)

    def _inspect(self, order: Inspect) -> Inspected:
        from .inspection import inspect

        return Inspected(
            inspect(self._ready or prepare.Ready("/", "", [], dict(os.environ)), self._children, order.counted)
        )

    def _start(self, order: Start, ready: prepare.Ready) -> Started:
        ready.env[ownership.VARIABLE] = str(self._tag)
        self._probe_server.redactor.learn(ready.env)
        self._ranks.survives_errors = not aborts.tears_down(ready.env)
        self._probe_server.folder = ownership.make_scratch(self._tag, self._probe_files) if order.probe else ""
        self._probe_files.clear()
        probe = (self._probe_server.folder, self._probe_server.name) if self._probe_server.folder else None
        pids: list[int] = []
        homes: list[Home] = []
        unbound = ""
        if order.numa:
            from . import numa

            homes, unbound = numa.homes(ready, len(order.ranks), self._children)
        for spawned in spawn.start_ranks(order, ready, probe, self._children, homes):
            pids.append(spawned.pid)
            self._loop.call(
                partial(self._adopt, spawned, ready.argv + order.ranks[len(pids) - 1].arguments, ready.python)
            )
        self._watch_gpus(ready)
        procs.trim_memory()
        return Started(pids, order.master, int(order.ranks[0].variables["MASTER_PORT"]), unbound)

    def _adopt(self, spawned: Spawned, argv: list[str], python: str) -> None:
        self.hand_offs.started(spawned.rank, argv, argv[0] != python, time.monotonic())
        self._ranks.add(spawned)
        self._children.watch(spawned.pid, partial(self._ranks.exited, spawned.rank))

    def _watch_gpus(self, ready: prepare.Ready) -> None:
        program = programs.which("nvidia-smi", ready.env, "/")
        if not program:
            return
        self.usage.devices = ready.env.get(environment.DEVICES, "").split(",")
        readings, end = os.pipe()

        def read() -> None:
            data = os.read(readings, 65536)
            self.usage.read_gpus(data.decode(errors="replace"))
            if not data:
                self._loop.forget(readings)

        try:
            self._children.start([program, *usage.GPU_QUERY], ready.env, stdout=end)
        except OSError:
            return  # charts are not worth a job
        finally:
            os.close(end)
        self._loop.call(lambda: self._loop.watch(readings, read))
