"""Finding and listing stored jobs. A finished job is read once."""

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orch.model.report import FINISHED, Report
from orch.model.text import fold_hosts, quote

from .folder import DamagedJob
from .home import Home

_SUMMARY = ("format", "id", "name", "state", "exit_code", "attempts", "world_size", "created", "started", "ended")


class NoSuchJob(Exception):
    pass


@dataclass(frozen=True)
class Entry:
    id: str
    name: str
    state: str
    created: float
    json: bytes  # the summary, ready to send


def summarize(report: Report) -> Entry:
    summary: dict[str, Any] = {key: report.get(key) for key in _SUMMARY}
    summary["hosts"] = fold_hosts(node["host"] for node in report["nodes"])
    summary["cause"] = (cause := report.get("cause")) and {"kind": cause["kind"], "message": cause["message"]}
    return Entry(report["id"], report["name"], report["state"], report["created"], json.dumps(summary).encode())


def find(wanted: str | None, jobs: Sequence[tuple[str, str]]) -> str:
    """Among ids and names, newest first: by id, by name, or by unique prefix. Nothing means the latest."""
    exact = [job for job, _ in jobs if job == wanted] or [job for job, name in jobs if not wanted or name == wanted]
    if exact:
        return exact[0]
    if not wanted:
        raise NoSuchJob("there are no jobs yet; start one with `orch submit`")
    matches = [job for job, _ in jobs if job.startswith(wanted)]
    if len(matches) > 1:
        raise NoSuchJob(f"{quote(wanted)} could be {', '.join(matches[:5])}; give more of the id")
    if not matches:
        raise NoSuchJob(f"no job has the id or name {quote(wanted)}; `orch ls` lists them")
    return matches[0]


class Catalog:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.damaged: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        self._entries: dict[str, Entry] = {}
        self._unfinished: set[str] = set()
        self._newest_first: list[str] = []
        self._listed = 0

    def refresh(self, skip: frozenset[str] = frozenset()) -> None:
        """Look for new and changed jobs, apart from those in `skip`, which their owner `put`s."""
        try:
            changed = os.stat(self.home.jobs).st_mtime_ns
        except OSError:
            return
        if changed != self._listed:
            present = set(self.home.job_ids())
            for gone in self._entries.keys() - present - skip:
                self._drop(gone)
            self._unfinished |= present - self._entries.keys() - self.damaged.keys()
            # Two changes within one tick of the filesystem's clock look like one.
            self._listed = changed if time.time_ns() - changed > 10**9 else 0
        for job_id in self._unfinished - skip:
            self._load(job_id)

    def put(self, entry: Entry) -> None:
        if earlier := self._entries.get(entry.id):
            self.counts[earlier.state] -= 1
        else:
            self._newest_first = []
        self._entries[entry.id] = entry
        self.counts[entry.state] += 1
        (self._unfinished.discard if entry.state in FINISHED else self._unfinished.add)(entry.id)

    def page(self, offset: int = 0, limit: int | None = None, state: str | None = None) -> tuple[list[Entry], int]:
        if len(self._newest_first) != len(self._entries):
            self._newest_first = sorted(self._entries, key=lambda job: self._entries[job].created, reverse=True)
        ids = [job for job in self._newest_first if self._entries[job].state == state] if state else self._newest_first
        return [self._entries[job] for job in ids[offset : None if limit is None else offset + limit]], len(ids)

    def _load(self, job_id: str) -> None:
        folder = self.home.job(job_id)
        if not (folder.path / "state.json").exists() and folder.is_new:
            return
        try:
            self.put(summarize(folder.report() | {"id": job_id}))
        except (DamagedJob, KeyError, TypeError) as error:
            if folder.path.exists():
                known = isinstance(error, DamagedJob)
                self.damaged[job_id] = str(error) if known else f"job {job_id} is damaged; delete {folder.path}"
            self._drop(job_id)

    def _drop(self, job_id: str) -> None:
        self._unfinished.discard(job_id)
        if entry := self._entries.pop(job_id, None):
            self.counts[entry.state] -= 1
            self._newest_first = []
