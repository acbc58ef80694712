"""Gathering the stacks of a node's ranks."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from ..contain import procs
from ..protocol.evidence import Stack
from .probes import Probe

_DUMP_SIGNAL = signal.SIGRTMAX - 3  # probe.connection registers it
_LIBRARIES = (b"/libtorch", b"/libnccl", b"/libmpi")


def entry(rank: int, pid: int, probe: Probe | None, workers: list[Probe], table: dict[int, procs.Process]) -> Stack:
    live = probe if probe and probe.open else None
    process = table.get(live.pid if live else pid)
    found: Stack = {
        "rank": rank, "state": process.state if process else "Z", "seen": bool(live), "threads": [], "activity": "",
        "lock": None, "issued": {}, "evaluating": False, "error": probe.error if probe else None, "workers": [],
        "dump": "", "hidden_work": 0,
    }  # fmt: skip
    if live and live.inside:
        found.update(live.inside)  # type: ignore[typeddict-item]
    for worker in workers:
        frames = worker.inside["threads"][0]["frames"] if worker.inside else []
        # Idle workers wait in multiprocessing's queue.
        if frames and not any(frame["file"].endswith("multiprocessing/queues.py") for frame in frames):
            found["workers"].append({"name": f"DataLoader worker (pid {worker.pid})", "frames": frames})
    if not (live and live.member):
        found["hidden_work"] = _hidden_work(table, pid, {known.pid for known in [*workers, live] if known})
    return found


def _hidden_work(table: dict[int, procs.Process], root: int, watched: set[int]) -> int:
    """Nanoseconds that the main threads of unwatched processes have run, if they could be making collectives."""
    total = 0
    for pid in {root, *(process.pid for process in procs.descendants(table, [root]))} - watched:
        maps = procs.read_file(f"/proc/{pid}/maps")
        if pid in table and any(library in maps for library in _LIBRARIES):
            total += 1 + int((procs.read_file(f"/proc/{pid}/schedstat").split() or [b"%d" % table[pid].ticks])[0])
    return total


def dump(probes: dict[int, Probe], folder: str) -> dict[int, str]:
    """Only faulthandler answers while C code holds the GIL, but its signal can cut a sleep short."""
    paths = {rank: f"{folder}/dump.{probe.pid}" for rank, probe in probes.items()}
    for rank, probe in probes.items():
        with suppress(OSError):
            # The script may have closed that descriptor, and opened a file of its own under the number.
            intact = os.readlink(f"/proc/{probe.pid}/fd/{probe.dump_descriptor}") == os.path.realpath(paths[rank])
            if intact and procs.catches(probe.pid, _DUMP_SIGNAL):
                probe.disturbed = True
                procs.send(probe.pid, _DUMP_SIGNAL)
    time.sleep(0.2)  # once in a job, just before it is stopped
    return {rank: procs.read_file(path).decode("latin-1") for rank, path in paths.items()}
