"""The agent's side of the probes: what is known about the inside of each rank."""

from __future__ import annotations

import marshal
import signal
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import procs
from .loop import Loop
from .messages import STACKS_ONLY, UNSEEN, Arrivals, AskStacks, Message, Snapshot, Stacks

_FRESH = 1.0  # a blocked rank confirms its snapshot four times a second
_STACK_WAIT = 1.5
_DUMP_SIGNAL = signal.SIGRTMAX - 3  # probe.watch registers it


class Probe:
    """One Python process of a rank."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.socket = connection
        self.pid = pid
        self.open = True
        self.buffer = b""
        self.heard = 0.0
        self.sight = STACKS_ONLY
        self.joined = False  # it is this rank of the job's process group
        self.collectives = 0
        self.waiting = False
        self.serial = 0
        self.snapshot: Snapshot | None = None
        self.error: dict[str, Any] = {}
        self.crashed_at = 0.0
        self.issued: dict[str, int] = {}
        self.left = False
        self.disturbed = False  # we signalled it for its stack, so how it ends is our doing
        self.stack: dict[str, Any] = {}


class Monitor:
    def __init__(self, loop: Loop, name: str, send: Callable[[Message], None], told: Callable[[], bool]) -> None:
        self.name = name
        self.folder = ""
        self.importing = False  # since the last beat
        self.news = False  # a snapshot counts only once a beat has vouched for it
        self.probes: dict[int, Probe] = {}
        self._loop = loop
        self._send = send
        self._told = told
        self._ranks: dict[Probe, int] = {}
        self._serial = 0
        self._asked: list[tuple[AskStacks, float]] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + name)
        self._listener.listen(256)
        self._listener.setblocking(False)
        loop.watch(self._listener.fileno(), self._accept)

    @property
    def busy(self) -> bool:
        return bool(self._asked)

    def pid(self, rank: int) -> int:
        probe = self.probes.get(rank)
        return probe.pid if probe and probe.open else 0

    def pulse(self, rank: int, pid: int, now: float) -> list[Any]:
        process = procs.read(self.pid(rank) or pid)
        stopped = process is not None and process.state == "T"
        probe = self.probes.get(rank)
        if probe is None:
            return [rank, UNSEEN, 0, 0, stopped]
        serial = probe.serial if probe.open and now - probe.heard < _FRESH else 0
        return [rank, probe.sight, probe.collectives, serial, stopped or (probe.open and probe.waiting)]

    def catch_up(self) -> None:
        """Read all that the probes have sent, since a rank's exit can be seen before its last words."""
        with suppress(BlockingIOError):
            while True:
                self._accept()
        for probe in list(self._ranks):
            with suppress(BlockingIOError):
                for _ in range(64):
                    if probe.open:
                        self._read(probe)

    def ask(self, question: str, argument: int = 0) -> None:
        for probe in self.probes.values():
            with suppress(OSError):
                probe.socket.send(f"{question} {argument}\n".encode())

    def ask_stacks(self, request: AskStacks, now: float) -> None:
        for probe in self.probes.values():
            probe.stack = {}
        self._asked.append((request, now + _STACK_WAIT))
        self.ask("stack")

    def answer_stacks(self, running: dict[int, int], now: float) -> None:
        """Reply once every probe has answered or had its time. `running` maps ranks to pids."""
        silent = {rank: probe for rank, probe in self.probes.items() if probe.open and not probe.stack}
        while self._asked and (not silent or now >= self._asked[0][1]):
            request, _ = self._asked.pop(0)
            entries = {rank: self._stack(rank, pid) for rank, pid in running.items()}
            if request.last_resort and silent:
                for rank, dump in self._dump(silent).items():
                    entries.get(rank, {})["dump"] = dump
            self._send(Stacks(request.request, list(entries.values())))

    def _stack(self, rank: int, pid: int) -> dict[str, Any]:
        process = procs.read(self.pid(rank) or pid)
        entry = {"rank": rank, "state": process.state if process else "Z", "seen": bool(self.pid(rank))}
        return {**entry, **self.probes[rank].stack} if self.pid(rank) else entry

    def _dump(self, probes: dict[int, Probe]) -> dict[int, str]:
        """Only faulthandler answers while C code holds the GIL, but its signal can cut a sleep short."""
        for probe in probes.values():
            if procs.catches(probe.pid, _DUMP_SIGNAL):
                probe.disturbed = True
                procs.send(probe.pid, _DUMP_SIGNAL)
        time.sleep(0.2)  # once in a job, just before it is stopped
        paths = {rank: f"{self.folder}/dump.{probe.pid}" for rank, probe in probes.items()}
        return {rank: procs.read_file(path).decode("latin-1") for rank, path in paths.items()}

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        pid = procs.own_peer(connection)
        if pid is None:
            connection.close()
            return
        connection.setblocking(False)
        probe = Probe(connection, pid)
        self._ranks[probe] = -1
        self._loop.watch(connection.fileno(), lambda: self._read(probe))

    def _read(self, probe: Probe) -> None:
        try:
            data = probe.socket.recv(256 << 10)
            probe.buffer += data
            while len(probe.buffer) >= 4 and len(probe.buffer) >= (
                end := 4 + struct.unpack_from(">I", probe.buffer)[0]
            ):
                kind, body = marshal.loads(probe.buffer[4:end])
                probe.buffer = probe.buffer[end:]
                self._hear(probe, kind, body)
        except (ConnectionError, ValueError, EOFError, TypeError):
            data = b""
        if not data:
            probe.open = False
            del self._ranks[probe]
            self._loop.forget(probe.socket.fileno())
            probe.socket.close()

    def _hear(self, probe: Probe, kind: str, body: Any) -> None:
        probe.heard = time.monotonic()
        if kind == "hello":
            self._ranks[probe], probe.joined = body
            current = self.probes.get(self._ranks[probe])
            # A helper that runs after the training, in a wrapper script, must not hide how the training ended.
            if probe.joined or current is None or not current.joined:
                self.probes[self._ranks[probe]] = probe
        elif kind == "pulse":
            probe.sight, probe.collectives, blocked, probe.waiting = body
            if not blocked:
                probe.serial, probe.snapshot = 0, None
        elif kind == "snapshot" and probe is self.probes.get(self._ranks[probe]):
            probe.serial = self._serial = self._serial + 1
            probe.snapshot = Snapshot(self._ranks[probe], probe.serial, body)
            self._send(probe.snapshot)
            self.news = True
        elif kind == "importing":
            self.importing = True
        elif kind == "error":
            probe.error, probe.crashed_at = {**body, "told": self._told()}, probe.heard
        elif kind == "issued":
            probe.issued, leaving = body
            probe.left = leaving and (probe.left or not self._told())
        elif kind == "stack":
            probe.stack = body
        elif kind == "arrivals":
            self._send(Arrivals(self._ranks[probe], *body))
