"""Who gets a graceful signal, and when.

A rank's own process comes first, and its helpers only once it has gone: a data loader worker that dies early raises
inside the rank's checkpoint handler. A shell wrapper passes nothing on, so we look through it.
"""

from __future__ import annotations

import os
import signal

from . import procs
from .procs import Process

_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "csh", "tcsh", "fish", "busybox", "time", "flock"}
_FILTERS = {"tee", "cat", "grep", "sed", "awk", "ts"}  # they end with their input, and a rank needs them until then


def _is_wrapper(process: Process) -> bool:
    try:
        program = os.path.basename(os.readlink(f"/proc/{process.pid}/exe"))  # a script's name hides its shell
    except OSError:
        program = process.name
    return program in _SHELLS


def principals(table: dict[int, Process], pid: int, probed: int) -> tuple[list[Process], list[Process]]:
    """The processes that do a rank's work, and the wrappers above them. `probed` is the pid that the probe knows."""
    root = table.get(pid)
    if root is None:
        return [], []
    if not _is_wrapper(root):
        return [root], []
    wrappers, workers = {root.pid: root}, []
    for process in procs.descendants(table, [pid]):
        if process.parent in wrappers and not process.dead:
            if _is_wrapper(process):
                wrappers[process.pid] = process
            elif process.name not in _FILTERS:
                workers.append(process)
    workers = [process for process in workers if process.pid == probed] or workers
    return (workers, list(wrappers.values())) if workers else ([root], [])


class GracefulStop:
    """Gives each process the stop signal once."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._needed = True
        self._principals: dict[int, list[Process]] = {}
        self._told: set[tuple[int, int]] = set()

    def already_sent(self, number: int) -> None:
        self._needed &= number != self._number

    def advance(self, ranks: dict[int, int], spared: set[int]) -> None:
        """`ranks` maps the pid of every rank that was started to its probed pid. The `spared` are not told yet."""
        table = procs.table()
        family = procs.descendants(table, [os.getpid()])
        ours = {process.pid: process for process in family}
        waiting = set(spared)
        for pid, probed in ranks.items():
            if pid in spared:
                continue
            if pid not in self._principals:
                self._principals[pid], wrappers = principals(ours, pid, probed)
                for process in self._principals[pid] + [
                    shell for shell in wrappers if procs.catches(shell.pid, self._number)
                ]:
                    self._tell(process)
                for process in wrappers:
                    procs.send(process.pid, signal.SIGCONT)
            if any(self._lives(process, ours) for process in self._principals[pid]):
                waiting.add(pid)
        finished = ranks.keys() - waiting
        for process in family:
            # Whose a daemon is cannot be told, so it waits for all ranks.
            if not waiting or process.session in finished:
                self._tell(process)

    @staticmethod
    def _lives(process: Process, table: dict[int, Process]) -> bool:
        now = table.get(process.pid)
        return now is not None and now.born == process.born and not now.dead

    def _tell(self, process: Process) -> None:
        if self._needed and (process.pid, process.born) not in self._told:
            self._told.add((process.pid, process.born))
            procs.send(process.pid, self._number)
            procs.send(process.pid, signal.SIGCONT)
