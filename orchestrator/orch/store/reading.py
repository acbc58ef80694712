"""Stored output as text, for `orch logs` and the REST API."""

from orch.model.prefix import Prefixer, label
from orch.model.report import Report
from orch.model.text import InputError

from . import logs
from .folder import JobFolder

PAGE = 1 << 20


def hosts_of(report: Report, attempt: int) -> dict[int, str]:
    """By rank."""
    past = {entry["attempt"]: entry["hosts"] for entry in report.get("history", [])}
    hosts = past.get(attempt) or [node["host"] for node in report["nodes"]]
    return {number: host for host, node in zip(hosts, report["nodes"], strict=False) for number in node["ranks"]}


class LogText:
    """One attempt's output: of one rank as it was written, or of all or `only` some, with each line prefixed."""

    def __init__(
        self, folder: JobFolder, report: Report, attempt: int | None, rank: int | None, only: set[int] | None = None
    ) -> None:
        latest = max(report["attempts"], 1)
        if attempt is not None and not 1 <= attempt <= latest:
            raise InputError(f"there is no attempt {attempt}; this job has attempts 1 to {latest}")
        if rank is not None and not 0 <= rank < report["world_size"]:
            raise InputError(f"there is no rank {rank}; this job has ranks 0 to {report['world_size'] - 1}")
        self.attempt = attempt or latest
        self.offset = 0
        self._folder = folder.logs(self.attempt)
        self._rank = rank
        self._only = only
        self._prefixer = Prefixer()
        self._labels = {number: label(number, host) for number, host in hosts_of(report, self.attempt).items()}

    def seek_tail(self, size: int) -> None:
        self.offset = logs.tail_offset(self._folder, self._rank, size)

    def read(self, limit: int = PAGE) -> bytes | None:
        """None when there is no more for now."""
        return self.advance(*self.fetch(limit))

    def fetch(self, limit: int) -> tuple[list[logs.Chunk], int]:
        return logs.read(self._folder, self.offset, self._rank, limit)

    def read_chunks(self) -> list[logs.Chunk] | None:
        """As the ranks wrote them, for a reader that lays them out itself."""
        before, (chunks, self.offset) = self.offset, self.fetch(PAGE)
        return None if self.offset == before else chunks

    def advance(self, chunks: list[logs.Chunk], offset: int) -> bytes | None:
        before, self.offset = self.offset, offset
        if offset == before:
            return None
        if self._rank is not None:
            return b"".join(chunk.data for chunk in chunks)
        feed = self._prefixer.feed
        chunks = chunks if self._only is None else [c for c in chunks if c.rank in self._only or c.rank == logs.NOBODY]
        return b"".join(feed((c.rank, c.stream), self._labels.get(c.rank, b""), c.data) for c in chunks)

    def finish(self) -> bytes:
        return self._prefixer.finish()
