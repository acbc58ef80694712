"""A job's resource use over time, for the dashboard and the metrics."""

import time
from collections.abc import Mapping
from typing import Any

from orch_agent.protocol.messages import Usage

_EVERY = 2.0
_MOST = 720


class Samples:
    def __init__(self) -> None:
        self.points: list[dict[str, float]] = []
        self._nodes: dict[int, Mapping[str, Any]] = {}
        self._interval = _EVERY
        self._last = time.monotonic(), 0

    def hear(self, node: int, usage: Usage) -> None:
        if usage:
            self._nodes[node] = usage

    def take(self, now: float, collectives: int) -> None:
        then, before = self._last
        if now - then < self._interval or not self._nodes:
            return
        point = {"time": time.time(), "collectives": max(collectives - before, 0) / (now - then)}
        for name in ("cpu", "memory", "gpu", "gpu_memory"):
            if values := [usage[name] for usage in self._nodes.values() if name in usage]:
                point[name] = sum(values) / (len(values) if name == "gpu" else 1)
        self.points.append(point)
        self._last = now, collectives
        if len(self.points) >= _MOST:  # a long run keeps its whole span, more coarsely
            self.points, self._interval = self.points[1::2], self._interval * 2
