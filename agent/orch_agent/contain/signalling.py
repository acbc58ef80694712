"""Who gets a graceful signal, and when.

A rank's own process comes first, and its helpers only once it has gone: a data loader worker that dies early raises
inside the rank's checkpoint handler. A wrapper may pass a signal on, swallow it or die of it, so we look through
wrappers and signal the script itself.
"""

from __future__ import annotations

import os
import signal

from . import procs
from .procs import Process

_WRAPPERS = {"time", "timeout", "flock", "setsid", "unshare", "nsenter", "bwrap", "xargs", "strace", "perf", "script"}
_FILTERS = {"tee", "cat", "grep", "sed", "awk", "ts"}  # they end with their input, and a rank needs them until then
_STOPS = (signal.SIGTERM, signal.SIGINT)  # a rank's own helpers handle these, so a handler says nothing of their role


def _program(process: Process) -> str:
    try:
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe"))  # a script's name hides its shell
    except OSError:
        return process.name


def _is_python(process: Process) -> bool:
    """Above the script, such a process is a launcher like torchrun, which has several and stops them itself."""
    return _program(process).startswith(("python", "pypy"))


def _is_wrapper(process: Process, below: list[Process], probed: int, number: int) -> bool:
    if _program(process) in procs.SHELLS | _WRAPPERS:
        return True
    if not number:
        return False
    expecting = [other.pid for other in below if procs.expects(other.pid, number)]
    if probed in expecting and not _is_python(process):
        return True
    # Any other program would die of a signal that only something below it is ready for.
    prepared = procs.expects(process.pid, number) or procs.blocks(process.pid, number)
    return bool(expecting) and number not in _STOPS and not prepared


def principals(
    table: dict[int, Process], pid: int, probed: int, number: int = 0
) -> tuple[list[Process], list[Process]]:
    """The processes that do a rank's work, and the wrappers above them, outermost first.

    `probed` is the pid that the probe knows, and `number` the signal that is about to be sent.
    """
    root = table.get(pid)
    if root is None:
        return [], []
    family = {process.pid: process for process in procs.descendants(table, [pid]) if not process.dead}
    wrappers: dict[int, Process] = {}
    workers = []
    for process in (root, *family.values()):
        if process is root or process.parent in wrappers:
            if _is_wrapper(process, procs.descendants(family, [process.pid]), probed, number):
                wrappers[process.pid] = process
            elif process is root or process.name not in _FILTERS:
                workers.append(process)
    if not any(map(_is_python, wrappers.values())):
        workers = [process for process in workers if process.pid == probed] or workers
    return (workers, list(wrappers.values())) if workers else ([root], [])


def _trapping_shells(wrappers: list[Process], number: int) -> list[Process]:
    return [shell for shell in wrappers if _program(shell) in procs.SHELLS and procs.catches(shell.pid, number)]


def pass_on(table: dict[int, Process], pid: int, probed: int, number: int) -> None:
    """Give one rank a signal of the user's, once."""
    workers, wrappers = principals(table, pid, probed, number)
    expecting = [process for process in workers if procs.expects(process.pid, number)]
    # A shell script with a trap is the rank itself, if nothing that it runs wants the signal.
    shell = [] if number in _STOPS else _trapping_shells(wrappers, number)[-1:]
    for process in expecting or shell or workers:
        procs.send(process.pid, number)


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
                self._principals[pid], wrappers = principals(ours, pid, probed, self._number)
                for process in self._principals[pid] + _trapping_shells(wrappers, self._number):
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
