"""The verdict on a job that did not succeed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .text import printable

Kind = Literal["exception", "exit", "signal", "oom", "deadlock", "stall", "timeout", "node_lost", "launch", "cancelled"]

HUNG, NO_HOST, CANCELLED = 124, 255, 130


@dataclass(frozen=True)
class Cause:
    kind: Kind
    exit_code: int
    message: str
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    detail: str = ""
    next_step: str = ""
    certain: bool = True

    def to_json(self) -> dict[str, Any]:
        return {key: printable(value) if isinstance(value, str) else value for key, value in vars(self).items()}


def hosts_of(ranks: Iterable[int], host_of: Mapping[int, str]) -> list[str]:
    return list(dict.fromkeys(host_of[rank] for rank in ranks))
