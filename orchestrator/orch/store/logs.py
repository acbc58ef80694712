"""Stored output.

    attempt-N/part-K/rank-R.log   a rank's stdout and stderr, as plain text
    attempt-N/part-K/index        one record per chunk, in the order of arrival
    attempt-N/part-K/times        when each of those arrived; older stores have none

The index is written after the text and is the truth: it orders the ranks, tells the streams apart, and says where a
new server must resume. An offset is a part and a record in it. Past the size limit the first part and the latest
three are kept.
"""

import os
import shutil
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from orch.model.text import size
from orch_agent.protocol.messages import STDERR, Output

_RECORD = struct.Struct("<IQIBQI")  # node, seq, rank, stream, position, length
_TIME = struct.Struct("<d")
_PART_BITS = 32
_KEPT = 3
_OPEN_FILES = 64
_SCAN = 50_000  # records that one read looks at
_REST = 5.0  # after a failed write, so that output does not take the room that the state file needs
_BLOCK = 2048  # records that a walk reads at a time
_LONGEST = 4 << 20  # of a chunk, whatever a damaged index says
NOBODY = -1  # the rank of orch's own marks
_DROPPED = b"[orch: gap: output was dropped here to keep within log_limit]\n"
_UNREADABLE = b"[orch: gap: stored output could not be read here]\n"


@dataclass(frozen=True)
class Chunk:
    rank: int
    stream: int
    data: bytes
    time: float = 0.0  # unknown, unless it was asked for and stored


class Entry(NamedTuple):
    """A record of the index, or with the rank NOBODY, the place of parts that were dropped."""

    offset: int
    rank: int
    stream: int
    position: int
    length: int


def _parts(folder: Path) -> list[int]:
    try:
        return sorted(int(name[5:]) for name in os.listdir(folder) if name.startswith("part-") and name[5:].isdigit())
    except OSError:
        return []


def _length(folder: Path, part: int) -> int:
    try:
        return os.stat(folder / f"part-{part}/index").st_size // _RECORD.size
    except OSError:
        return 0


def _entries(path: Path, layout: struct.Struct, first: int, most: int) -> Iterator[tuple[Any, ...]]:
    try:
        with open(path, "rb") as file:
            file.seek(first * layout.size)
            data = file.read(most * layout.size)
    except OSError:
        data = b""
    return layout.iter_unpack(data[: len(data) - len(data) % layout.size])


def _records(folder: Path, part: int, first: int, most: int) -> Iterator[tuple[int, ...]]:
    return _entries(folder / f"part-{part}/index", _RECORD, first, most)


class LogWriter:
    """For one thread. A full disk costs output, with a mark, and nothing else."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.problem = ""
        self._folder = folder
        self._limit = limit
        self._part = 0
        self._resting = 0.0
        self._ends: dict[str, int] = {}
        self._size = 0
        self._files: dict[str, int] = {}
        self._lost: dict[int, int] = {}

    def recover(self) -> dict[int, int]:
        """Cut off what an earlier writer did not get to index. Returns the last chunk stored of each node."""
        last = {}
        for part in _parts(self._folder):
            self._part, length = part, _length(self._folder, part)
            self._ends = {"index": length * _RECORD.size, "times": length * _TIME.size}
            for first in range(0, length, _SCAN):
                for node, seq, rank, _, position, written in _records(self._folder, self._part, first, _SCAN):
                    last[node], self._ends[f"rank-{rank}.log"] = seq, position + written
        self._size = sum(self._ends.values())
        with suppress(OSError):
            for path in (self._folder / f"part-{self._part}").iterdir():
                os.truncate(path, self._ends.get(path.name, 0))
        return last

    def write(self, node: int, chunk: Output) -> None:
        data, name = chunk.data, f"rank-{chunk.rank}.log"
        if chunk.rank in self._lost:
            data = f"[orch: gap: {size(self._lost[chunk.rank])} could not be stored]\n".encode() + data
        position, index = self._ends.get(name, 0), self._ends.get("index", 0)
        if time.monotonic() < self._resting:
            self._lost[chunk.rank] = self._lost.get(chunk.rank, 0) + len(chunk.data)
            return
        try:
            self._put(name, position, data)
            self._put("times", index // _RECORD.size * _TIME.size, _TIME.pack(time.time()))
            self._put("index", index, _RECORD.pack(node, chunk.seq, chunk.rank, chunk.stream, position, len(data)))
        except OSError as error:
            self.problem = error.strerror or "it cannot be written"
            self._resting = time.monotonic() + _REST
            self._lost[chunk.rank] = self._lost.get(chunk.rank, 0) + len(chunk.data)
            with suppress(OSError, KeyError):
                os.ftruncate(self._files[name], position)
            return
        self._lost.pop(chunk.rank, None)
        self._ends[name], self._ends["index"] = position + len(data), index + _RECORD.size
        self._size += len(data) + _RECORD.size + _TIME.size
        if self._size >= self._limit / (_KEPT + 1):
            self.close()
            self._part, self._ends, self._size = self._part + 1, {}, 0
            if self._part > _KEPT:
                shutil.rmtree(self._folder / f"part-{self._part - _KEPT}", ignore_errors=True)

    def close(self) -> None:
        while self._files:
            with suppress(OSError):
                os.close(self._files.popitem()[1])

    def _put(self, name: str, position: int, data: bytes) -> None:
        if name not in self._files:
            if len(self._files) >= _OPEN_FILES:
                os.close(self._files.pop(next(iter(self._files))))
            part = self._folder / f"part-{self._part}"
            if not self._size:
                for folder in (self._folder, part):
                    folder.mkdir(mode=0o700, exist_ok=True)
            self._files[name] = os.open(part / name, os.O_WRONLY | os.O_CREAT, 0o600)
        written = 0
        while written < len(data):
            written += os.pwrite(self._files[name], data[written:], position + written)


def read(folder: Path, offset: int, rank: int | None, limit: int, timed: bool = False) -> tuple[list[Chunk], int]:
    """About `limit` bytes from `offset` on, and the next offset, which stays the same when there is no more."""
    part, record = divmod(offset, 1 << _PART_BITS)
    later = [number for number in _parts(folder) if number > part]  # first: a later part proves this one complete
    if record >= _length(folder, part):
        if not later:
            return [], offset
        dropped = later[0] > part + 1 or not _length(folder, part)
        mark = Chunk(NOBODY, STDERR, _DROPPED)
        return [mark] * dropped, later[0] << _PART_BITS
    chunks, times = [], _entries(folder / f"part-{part}/times", _TIME, record, _SCAN) if timed else iter(())
    for _, _, owner, stream, position, length in _records(folder, part, record, _SCAN):
        offset, (arrived,) = offset + 1, next(times, (0.0,))
        if rank in (None, owner):
            with (
                suppress(OSError, OverflowError, ValueError),
                open(f"{folder}/part-{part}/rank-{owner}.log", "rb", 0) as file,
            ):
                chunks.append(Chunk(owner, stream, os.pread(file.fileno(), min(length, _LONGEST), position), arrived))
            if (limit := limit - length) <= 0:
                break
    return chunks, offset


def tail_offset(folder: Path, ranks: Collection[int] | None, wanted: int) -> int:
    """An offset about `wanted` bytes before the end."""
    index = Index(folder)
    for entry in index.before(index.end):
        wanted -= entry.length if ranks is None or entry.rank in ranks else 0
        if wanted <= 0:
            return entry.offset
    return 0


class Index:
    """An attempt's output as far as it was stored when this was made, to be walked in either direction."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lengths = {part: _length(folder, part) for part in _parts(folder)}
        last = max(self._lengths, default=0)
        self.end = last << _PART_BITS | self._lengths.get(last, 0)

    def after(self, offset: int) -> Iterator[Entry]:
        """From `offset` on."""
        for part, length in self._lengths.items():
            start = part << _PART_BITS
            if offset < start and part - 1 not in self._lengths:
                yield Entry(start - 1, NOBODY, STDERR, 0, 0)
            for first in range(max(offset - start, 0), length, _BLOCK):
                yield from self._block(part, first, min(first + _BLOCK, length))

    def before(self, offset: int) -> Iterator[Entry]:
        """The latest first."""
        for part, length in reversed(self._lengths.items()):
            start = part << _PART_BITS
            for end in range(min(offset - start, length), 0, -_BLOCK):
                yield from reversed(self._block(part, max(end - _BLOCK, 0), end))
            if part and offset >= start and part - 1 not in self._lengths:
                yield Entry(start - 1, NOBODY, STDERR, 0, 0)

    def data(self, entry: Entry) -> bytes:
        if entry.rank == NOBODY:
            return _DROPPED
        path, length = f"{self._folder}/part-{part_of(entry)}/rank-{entry.rank}.log", min(entry.length, _LONGEST)
        with suppress(OSError, OverflowError, ValueError), open(path, "rb", 0) as file:
            if len(data := os.pread(file.fileno(), length, entry.position)) == length:
                return data
        return _UNREADABLE

    def share(self, offset: int) -> float:
        """Of all chunks, those that lie before `offset`."""
        earlier = (min(max(offset - (part << _PART_BITS), 0), length) for part, length in self._lengths.items())
        return sum(earlier) / (sum(self._lengths.values()) or 1)

    def at_share(self, share: float) -> int:
        left = int(share * sum(self._lengths.values()))
        for part, length in self._lengths.items():
            if left < length:
                return part << _PART_BITS | left
            left -= length
        return self.end

    def _block(self, part: int, first: int, end: int) -> list[Entry]:
        records = enumerate(_records(self._folder, part, first, end - first), part << _PART_BITS | first)
        return [Entry(offset, *record[2:]) for offset, record in records]


def part_of(entry: Entry) -> int:
    return entry.offset >> _PART_BITS
