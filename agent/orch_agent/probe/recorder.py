"""Reading torch's flight recorder. It is private to torch, so every feature is detected and none is assumed.

A snapshot is {"blocked": kind, "backend", "groups": {name: members as [start, stop, step] runs}, "issued": {name:
sequence number, absent if unknown}, "closed": [names], "pending": [[group, seq, op, elements, dtype]], "familiar": how
many ops, up to the first pending one, repeat an earlier run, "helpers": whether another thread might issue a
collective, "stack"}.
"""

from __future__ import annotations

import json
import math
import pickle
import sys
import time
from collections.abc import Iterator
from typing import Any

from . import frames

STACKS_ONLY, NO_RECORDER, RECORDED = 1, 2, 3  # as in orch_agent.messages, which ranks cannot import
_QUIET = 1.0
_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}


def runs(members: list[int]) -> list[list[int]]:
    """Ranks as ranges, or a snapshot would grow with the world."""
    found: list[list[int]] = []
    for rank in sorted(members):
        if found and found[-1][1] - found[-1][0] == 1:
            found[-1][1:] = rank + 1, rank - found[-1][0]
        elif found and rank - (found[-1][1] - 1) == found[-1][2]:
            found[-1][1] = rank + 1
        else:
            found.append([rank, rank + 1, 1])
    return found


def familiarity(history: list[Any], most: int = 32) -> int:
    last = len(history) - 1
    best = 0
    for end in range(last - 1, -1, -1):
        length = 0
        while length <= min(end, most - 1) and history[end - length] == history[last - length]:
            length += 1
        best = max(best, length)
        if best == most:
            break
    return best


def _operation(entry: dict[str, Any]) -> list[Any]:
    elements = sum(math.prod(shape) for shape in entry.get("input_sizes") or [])
    name = entry["profiling_name"].rpartition(":")[2]
    return [entry["process_group"][0], name, elements, "".join((entry.get("input_dtypes") or [])[:1])]


class Recorder:
    def __init__(self, c10d: Any, main: int) -> None:
        self.doing = ""
        self._c10d = c10d
        self._native = sys.modules.get("torch._C._distributed_c10d")
        self._main = main
        self._clock = time.pthread_getcpuclockid(main)
        self._cpu = 0.0
        self._polled = 0.0
        self._backends = [name for name, call in _DUMPS.items() if hasattr(self._native, call + "_json")]
        self._raw: list[bytes] = []
        self._status: dict[tuple[str, int], tuple[int, int]] = {}  # enqueued and completed, by backend and group id
        self._names: dict[tuple[str, int], str] = {}
        self._sought: set[tuple[str, int]] = set()
        self._entries: list[dict[str, Any]] | None = None
        self._transfers = 0
        self._changed = self._dumped = 0.0
        self._place: object = None
        self._view: dict[str, Any] = {}
        self._ever: set[str] = set()
        self._closed = False

    def is_member(self, rank: int, world: int) -> bool:
        try:
            return bool(self._c10d.get_rank() == rank and self._c10d.get_world_size() == world)
        except Exception:
            # A short script can open and close its group between two looks.
            self._read_status()
            return bool(self._status) and not self._c10d.is_initialized()

    def poll(self, joined: bool, now: float) -> Iterator[tuple[str, Any]]:
        running = frames.threads()
        top = running.pop(self._main, None)
        cpu = time.clock_gettime(self._clock)
        idle, spent = cpu - self._cpu < 0.01 * (now - self._polled), cpu > self._cpu
        self._cpu, self._polled = cpu, now
        self.doing = frames.activity(top, idle)
        self._transfers += self.doing == "p2p" and spent
        place = (top.f_code, top.f_lasti) if top and self.doing in ("collective", "sync") else None
        if self._read_status() or (place != self._place and not self._device_busy()):
            self._changed, self._view = now, {}
        self._place = place
        if joined:
            yield from self._examine(top, running, now)
        sight = (RECORDED if self._recording() else NO_RECORDER) if joined else STACKS_ONLY
        count = self._transfers + sum(max(enqueued, 0) for enqueued, _ in self._status.values())
        waiting = self.doing not in ("", "exiting") or bool(self._view.get("pending"))
        yield "pulse", (sight, count, bool(self._view), waiting)

    def issued(self) -> dict[str, int]:
        """The last sequence number by group name. A name that was used again means its newest group."""
        self._read_status()
        last = {entry["key"]: entry["collective_seq_id"] for entry in self._dump()}
        # The count of enqueued work can only overstate what the ring has lost, and that proves less, never more.
        issued = {name: last.get(key, self._status.get(key, (0, 0))[0]) for name, key in self._current().items()}
        if self._recording() and self._status.keys() <= self._names.keys():
            issued = {**dict.fromkeys(self._ever, 0), **issued}
        return issued

    def arrivals(self, window: int) -> tuple[str, int, list[float]] | None:
        """When this rank reached the latest collectives of its busiest group."""
        entries, current = self._dump(), set(self._current().values())
        by_group: dict[str, dict[int, float]] = {}
        for entry in entries[-4 * window :]:
            if entry["key"] in current and not entry.get("is_p2p"):
                times = by_group.setdefault(entry["process_group"][0], {})
                times.setdefault(entry["collective_seq_id"], entry["time_created_ns"] / 1e9)
        if not by_group:
            return None
        name, times = max(by_group.items(), key=lambda item: len(item[1]))
        first = last = max(times)
        while first - 1 in times and last - first < window:
            first -= 1
        return name, first, [times[seq] for seq in range(first, last + 1)]

    def _examine(self, top: Any, others: dict[int, Any], now: float) -> Iterator[tuple[str, Any]]:
        groups = self._groups()
        self._ever.update(groups)
        if self._status.keys() - self._names.keys() - self._sought and now - self._dumped > _QUIET:
            self._dump()  # learn a new group's name before the ring forgets it
            self._sought, self._dumped = set(self._status), now
        if self._closed != (not groups):
            self._closed = not groups
            yield "issued", (self.issued(), self._closed)
        closed = sorted((self._ever | set(self._names.values())) - groups.keys())
        blocked = self.doing if self._place else "device" if self._device_busy() else ""
        if now - self._changed < _QUIET or not (blocked or closed):
            self._view = {}
            return
        # The full dump holds the GIL for 20 ms, so it is taken once, when the script is waiting anyway.
        view = dict(self._view or self._snapshot(groups, top))
        issuers = {entry.get("thread_id") for entry in self._dump()}
        helpers = any(
            frames.activity(frame, idle=False) != "collective"
            and (str(ident) in issuers or not frames.is_harmless(frame))
            for ident, frame in others.items()
        )
        view.update(blocked=blocked, closed=closed, helpers=helpers)
        if view != self._view:
            self._view = view
            yield "snapshot", view

    def _snapshot(self, groups: dict[str, list[int]], top: Any) -> dict[str, Any]:
        if self._place:
            self._entries = None  # an entry can retire after the counters last moved
        # NCCL records a batch of sends and receives as "coalesced", though not every member need take part.
        entries = [e for e in self._dump() if not e.get("is_p2p") and not e["profiling_name"].endswith(":coalesced")]
        self._name_evicted(list(groups))
        current = {key for name, key in self._current().items() if name in groups}
        pending = [
            index
            for index, entry in enumerate(entries)
            if entry["key"] in current
            and not entry.get("retired", True)
            # NCCL's coalesced operations leave entries that never retire.
            and (entry["key"][0] == "gloo" or entry["collective_seq_id"] > self._status.get(entry["key"], (0, 0))[1])
        ]
        history = [_operation(entry) for entry in entries]
        return {
            "backend": "nccl" if any(backend == "nccl" for backend, _ in self._status) else "gloo",
            "groups": {name: runs(members) for name, members in groups.items()},
            "issued": self.issued(),
            "pending": [[history[i][0], entries[i]["collective_seq_id"], *history[i][1:]] for i in pending],
            "familiar": familiarity(history[: pending[0] + 1]) if pending else 0,
            "stack": frames.stack(top),
        }

    def _name_evicted(self, live: list[str]) -> None:
        """Gloo numbers its groups as they are made. Below one whose number is its position, none can be missing."""
        if all(backend == "gloo" for backend, _ in self._status):
            fitting = [number for (_, number), name in self._names.items() if live[number : number + 1] == [name]]
            for number in range(max(fitting, default=0)):
                if ("gloo", number) in self._status:
                    self._names.setdefault(("gloo", number), live[number])

    def _groups(self) -> dict[str, list[int]]:
        world: Any = getattr(self._c10d, "_world", None)
        names, members = dict(getattr(world, "pg_names", {})), dict(getattr(world, "pg_group_ranks", {}))
        return {str(name): list(members[group]) for group, name in names.items() if group in members}

    def _current(self) -> dict[str, tuple[str, int]]:
        """A name that serves two backends has two sequences, so it cannot be compared and is left out."""
        current = {name: key for key, name in sorted(self._names.items())}
        mixed = {name for key, name in self._names.items() if key[0] != current[name][0]}
        self._ever -= mixed
        return {name: key for name, key in current.items() if name not in mixed}

    def _recording(self) -> bool:
        return bool(self._backends) and (bool(self._names) or not self._status)

    def _device_busy(self) -> bool:
        return any(key[0] == "nccl" and enqueued > completed for key, (enqueued, completed) in self._status.items())

    def _read_status(self) -> bool:
        """The cheap look, in microseconds. True if anything moved."""
        try:
            raw = [getattr(self._native, _DUMPS[backend] + "_json")(False, False) for backend in self._backends]
            if raw == self._raw:
                return False
            self._status = {
                (backend, int(group)): (int(row["last_enqueued_collective"]), int(row["last_completed_collective"]))
                for backend, text in zip(self._backends, raw)
                for group, row in (json.loads(text).get("pg_status") or {}).items()
            }
        except Exception:
            raw, self._backends, self._status = [], [], {}
        self._raw, self._entries = raw, None
        return True

    def _dump(self) -> list[dict[str, Any]]:
        if self._entries is None:
            self._entries = []
            try:
                for backend in sorted({backend for backend, _ in self._status}):
                    # Never with stack traces: that imports torch._inductor from this thread and can crash the job.
                    dump = pickle.loads(getattr(self._native, _DUMPS[backend])(True, False, False))
                    for entry in dump.get("entries") or []:
                        entry["key"] = backend, entry["pg_id"]
                        if "collective_seq_id" in entry:
                            self._names[entry["key"]] = str(entry["process_group"][0])
                            self._entries.append(entry)
            except Exception:
                self._backends, self._entries = [], []
        return self._entries
