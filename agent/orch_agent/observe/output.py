"""Rank output on its way to the coordinator: cut at line ends, numbered, and kept until it has been stored. Pure."""

from __future__ import annotations

from collections import deque

from ..link.window import LARGEST, Window
from ..protocol.messages import Output

BUFFER = 8 << 20  # held for a coordinator that is away
PIECE = 128 << 10
_OVERHEAD = 128  # what Python spends on a chunk, so that many small ones are bounded too


class Lines:
    """Holds back the unfinished line of one stream, unless it is a progress bar or very long."""

    def __init__(self) -> None:
        self._open = False  # the last line has no end yet
        self._partial = b""
        self._redrawing = False

    def feed(self, data: bytes) -> bytes:
        self._open = not data.endswith(b"\n")
        data = self._partial + data
        cut = data.rfind(b"\n") + 1
        # A display of several lines, like Rich's, erases them or hides the cursor before it draws them.
        drawing = data.find(b"\r", cut) >= 0 or (cut < len(data) and (b"\x1b[2K" in data or b"\x1b[?25" in data))
        self._redrawing = drawing or (self._redrawing and not cut)
        if self._redrawing or len(data) - cut >= PIECE:
            cut = len(data)
        self._partial = data[cut:]
        return data[:cut]

    def finish(self) -> bytes:
        """What was held back, with the line ended."""
        return self.feed(b"\n") if self._open else b""


class Backlog:
    def __init__(self) -> None:
        self._waiting: deque[tuple[int, int, bytes]] = deque()
        self._waiting_size = 0
        self._window = Window()
        self._unstored: deque[tuple[Output, float]] = deque()  # with the times they were sent
        self._unstored_size = 0
        self._lost: dict[tuple[int, int], int] = {}
        self._seq = 0

    @property
    def behind(self) -> bool:
        return self._waiting_size >= LARGEST

    @property
    def all_sent(self) -> bool:
        return not self._waiting and not self._lost

    def add(self, rank: int, stream: int, data: bytes) -> None:
        if data:
            self._waiting.append((rank, stream, data))
            self._waiting_size += len(data) + _OVERHEAD

    def shed(self) -> None:
        """Make room by dropping the oldest output. The gap is marked when sending resumes."""
        while self._waiting_size >= BUFFER:
            rank, stream, data = self._pop()
            self._lost[rank, stream] = self._lost.get((rank, stream), 0) + len(data)

    def take(self, now: float) -> Output | None:
        if self._unstored_size >= self._window.size or self.all_sent:
            return None
        if self._lost:
            (rank, stream), size = self._lost.popitem()
            data = b"[orch: gap: %d bytes of output were dropped while the coordinator was away]\n" % size
        else:
            rank, stream, data = self._pop()
            if len(data) > self._window.size:
                cut = data.rfind(b"\n", 0, self._window.size) + 1 or self._window.size
                data, rest = data[:cut], data[cut:]
                self._waiting.appendleft((rank, stream, rest))
                self._waiting_size += len(rest) + _OVERHEAD
        self._seq += 1
        chunk = Output(self._seq, rank, stream, data)
        self._unstored.append((chunk, now))
        self._unstored_size += len(data) + _OVERHEAD
        return chunk

    def credit(self, seq: int, now: float) -> None:
        while self._unstored and self._unstored[0][0].seq <= seq:
            chunk, sent = self._unstored.popleft()
            self._unstored_size -= len(chunk.data) + _OVERHEAD
            self._window.answered(len(chunk.data), now - sent)

    def after(self, seq: int) -> list[Output]:
        """What a new link has to carry again."""
        return [chunk for chunk, _ in self._unstored if chunk.seq > seq]

    def _pop(self) -> tuple[int, int, bytes]:
        entry = self._waiting.popleft()
        self._waiting_size -= len(entry[2]) + _OVERHEAD
        return entry
