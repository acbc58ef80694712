"""The ranks that wait in a debugger, and the lines that pass to and from them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..protocol.messages import Debugging, DebugLine, Message
from .probes import Probe

_KEPT = 64 << 10  # of a stop's text, for a coordinator that comes later


class Debuggers:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._latest: dict[int, Debugging] = {}  # each with the text since its rank stopped
        # By rank. Of several processes of one rank, the first has the prompt, and what the others say waits.
        self._lines: dict[int, dict[Probe, list[Any]]] = {}

    @property
    def active(self) -> bool:
        return any(self._lines.values())

    def hear(self, line: Probe, said: Any) -> None:
        self._lines.setdefault(line.rank, {}).setdefault(line, []).append(said)
        self._pass_on(line.rank)

    def closed(self, line: Probe) -> None:
        lines = self._lines.get(line.rank, {})
        if next(iter(lines), None) is line and self._latest[line.rank].state in ("prompt", "busy"):
            self.hear(line, {"state": "resumed", "place": "", "text": ""})  # its process has died
        lines.pop(line, None)
        self._pass_on(line.rank)

    def answer(self, order: DebugLine) -> None:
        latest = self._latest.get(order.rank)
        if latest and latest.state == "prompt":
            self._latest[order.rank], data = latest._replace(state="busy"), order.text.encode(errors="replace")
            with suppress(OSError):
                next(iter(self._lines[order.rank])).socket.sendall(len(data).to_bytes(4, "big") + data)

    def states(self) -> list[Debugging]:
        return list(self._latest.values())

    def _pass_on(self, rank: int) -> None:
        waiting = next(iter(self._lines.get(rank, {}).values()), [])
        while waiting:
            before = self._latest.get(rank) or Debugging(rank, "resumed", "", 0, "")
            news = Debugging(rank, offset=before.offset + len(before.text), **waiting.pop(0))
            self._send(news)
            text = ((before.text if before.state in ("prompt", "busy") else "") + news.text)[-_KEPT:]
            self._latest[rank] = news._replace(offset=news.offset + len(news.text) - len(text), text=text)
