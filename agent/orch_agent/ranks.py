"""The running ranks of a node: their output, and how each one ended."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from . import environment, procs, signalling
from .loop import Loop
from .machine import Life
from .messages import STDERR, STDOUT, Outcome
from .monitor import Monitor, Probe
from .output import PIECE, Backlog, Lines
from .spawn import Spawned
from .usage import OomWatch

_LINGER = 2.0  # an interpreter that has torch loaded needs about a second to exit by itself
_HELPER_LINGER = 8.0


class Ranks:
    def __init__(
        self, loop: Loop, life: Life, monitor: Monitor, stop_signal: int, report: Callable[[Outcome], None]
    ) -> None:
        self.started: dict[int, int] = {}  # pids by rank
        self.running: dict[int, int] = {}
        self.env: dict[str, str] = {}
        self.backlog = Backlog()
        self.oom = OomWatch()
        self.bytes_read = 0
        self._loop = loop
        self._life = life
        self._monitor = monitor
        self._stop_signal = stop_signal
        self._report = report
        self._pipes: dict[tuple[int, int], int] = {}
        self._lines: dict[tuple[int, int], Lines] = {}
        self._lingering: set[int] = set()
        self._paused = False

    def add(self, spawned: Spawned) -> None:
        self.started[spawned.rank] = self.running[spawned.rank] = spawned.pid
        for stream, fd in spawned.pipes.items():
            key = spawned.rank, stream
            self._pipes[key], self._lines[key] = fd, Lines()
            self._loop.watch(fd, partial(self._read, key))

    def regulate(self, coordinator_listens: bool) -> None:
        """Ranks that flood wait for a coordinator that is working the backlog off, but never for an absent one."""
        if not coordinator_listens:
            self.backlog.shed()
        if self._paused != (coordinator_listens and self.backlog.behind):
            self._paused = not self._paused
            for key, fd in self._pipes.items():
                if self._paused:
                    self._loop.forget(fd)
                else:
                    self._loop.watch(fd, partial(self._read, key))

    def exited(self, rank: int, status: int) -> None:
        del self.running[rank]
        self._monitor.catch_up()
        for stream in (STDOUT, STDERR):
            self._drain((rank, stream))
        self._report(self._outcome(rank, status))

    def report_lingering(self, now: float) -> None:
        for rank, probe in self._monitor.probes.items():
            if not (probe.error and probe.open) or rank not in self.running or rank in self._lingering:
                continue
            if self._is_vital(rank, probe):
                hung = now - probe.crashed_at > _LINGER
            else:
                # It may be a helper whose failure the wrapper expects, unless the wrapper has long waited for it alone.
                hung = now - probe.crashed_at > _HELPER_LINGER and self._workers(rank) == [probe.pid]
            if hung:
                self._lingering.add(rank)
                self._report(self._outcome(rank, None))

    def _is_vital(self, rank: int, probe: Probe) -> bool:
        return probe.joined or probe.pid == self.started[rank] or rank in self._lingering

    def _workers(self, rank: int) -> list[int]:
        return [process.pid for process in signalling.principals(procs.table(), self.running[rank], 0)[0]]

    def close_output(self) -> None:
        for key in list(self._pipes):
            self._drain(key)
        for key in list(self._pipes):
            self._close(key)

    def _outcome(self, rank: int, status: int | None) -> Outcome:
        now = time.monotonic()
        # A signal that we did not send was not our doing, even if the rank was slow enough in dying to be told.
        ours = (self._stop_signal, signal.SIGKILL if now >= self._life.kill_at else 0)
        foreign = status in (-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGBUS) and -(status or 0) not in ours
        probe = self._monitor.probes.get(rank)
        told = (self._life.stopping or bool(probe and probe.disturbed)) and not foreign
        tails = [self._lines[rank, stream].tail for stream in (STDERR, STDOUT) if (rank, stream) in self._lines]
        killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL) and not told
        outcome = Outcome(
            rank,
            exited=status is not None,
            status=status or 0,
            told=told,
            tail=environment.redact(next(filter(None, tails), b"").decode(errors="replace"), self.env),
            oom=self.oom.evidence(now) if killed else "",
            seen=False,
        )
        if probe is None:
            return outcome
        error = dict(probe.error)
        for key in error.keys() & {"summary", "traceback"}:
            error[key] = environment.redact(error[key], self.env)
        if not self._is_vital(rank, probe) and error.get("summary", "")[:60] not in outcome.tail[-2000:]:
            error = {}
        return outcome._replace(
            error=error, issued=probe.issued, collectives=probe.collectives, left=probe.left, seen=True
        )

    def _drain(self, key: tuple[int, int]) -> None:
        with suppress(BlockingIOError):
            for _ in range(9):  # more than a pipe holds, yet bounded if a descendant keeps writing
                if key in self._pipes:
                    self._read(key)

    def _read(self, key: tuple[int, int]) -> None:
        data = os.read(self._pipes[key], PIECE)
        self.bytes_read += len(data)
        if data:
            self.backlog.add(*key, self._lines[key].feed(data))
        else:
            self._close(key)

    def _close(self, key: tuple[int, int]) -> None:
        self.backlog.add(*key, self._lines[key].finish())
        self._loop.forget(self._pipes[key])
        os.close(self._pipes.pop(key))
