"""Ending processes by force: a supervisor's own descendants, or whatever bears a tag."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from ..protocol.messages import KILL_WAIT, Cleaned
from . import ownership, procs


def reap(on_exit: Callable[[int, int], object] = lambda pid, status: None) -> bool:
    """Collect dead children. True when none is left, which in a subreaper proves that the whole tree is empty."""
    for _ in range(1000):  # a child that keeps forking must not hold the caller here
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return True
        if not pid:
            break
        on_exit(pid, os.waitstatus_to_exitcode(status))
    return False


def kill_descendants(spare: int = 0) -> list[int]:
    """One round of KILL. Returns the pids that were alive."""
    me = os.getpid()
    # A process that forks and exits in a loop outruns a scan of /proc, but not a look at our own children.
    for child in reversed(procs.read_file(f"/proc/{me}/task/{me}/children").split()):
        if int(child) != spare:
            procs.send(int(child), signal.SIGKILL)
    victims = [process for process in procs.descendants(procs.table(), [me]) if process.pid != spare]
    # Every session below us was made below us, so these groups hold nobody else. A group kill cannot be outrun.
    for group in {process.group for process in victims} - {os.getpgrp(), spare, 0, 1}:
        procs.send(-group, signal.SIGKILL)
    for process in victims:
        procs.send(process.pid, signal.SIGKILL)
    return [process.pid for process in victims if not process.dead]


def end_descendants() -> None:
    deadline = time.monotonic() + KILL_WAIT
    while not reap() and time.monotonic() < deadline:
        kill_descendants()
        time.sleep(0.002)


def _tagged() -> dict[int, list[procs.Process]]:
    """This user's live processes by tag, with their descendants."""
    table = procs.table()
    table.pop(os.getpid(), None)
    roots: dict[int, list[int]] = {}
    for pid in table:
        tag = ownership.tag_of(pid)
        if tag is not None:
            roots.setdefault(tag, []).append(pid)
    found = {}
    for tag, pids in roots.items():
        family = {*(table[pid] for pid in pids), *procs.descendants(table, pids)}
        found[tag] = [process for process in family if not process.dead]
    return found


def sweep(tags: set[int]) -> list[int]:
    """End all that bears one of `tags`. Returns the pids that KILL could not end."""
    deadline = time.monotonic() + KILL_WAIT
    while True:
        left = [process.pid for tag, family in _tagged().items() if tag in tags for process in family]
        if not left or time.monotonic() > deadline:
            break
        for pid in left:
            procs.send(pid, signal.SIGKILL)
        time.sleep(0.01)
    for tag in tags:
        ownership.remove_scratch(tag)
    return sorted(left)


def clean(dry_run: bool, only: list[int]) -> Cleaned:
    """End the processes of attempts that have neither a guardian nor an agent."""
    tagged = {tag: family for tag, family in _tagged().items() if not only or tag in only}
    sockets = procs.read_file("/proc/net/unix").decode(errors="replace")
    dead = {
        tag
        for tag, family in tagged.items()
        if f"@{ownership.socket_name(tag)[1:]}\n" not in sockets
        and not any(process.name in ownership.SUPERVISORS for process in family)
    }
    found = sorted(process.pid for tag in dead for process in tagged[tag])
    unkillable = [] if dry_run else sweep(dead)
    return Cleaned([pid for pid in found if pid not in unkillable], unkillable, len(tagged) - len(dead))
