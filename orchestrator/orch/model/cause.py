"""The verdict on a job that did not succeed."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .text import printable

Kind = Literal[
    "exception", "exit", "signal", "oom", "hardware", "deadlock", "stall", "timeout", "node_lost", "launch", "cancelled"
]

HUNG, NO_HOST, CANCELLED = 124, 255, 130

_REPORTED = ("kind", "exit_code", "message", "ranks", "hosts", "detail", "next_step", "certain")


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
    # The rest is for orch's own decisions.
    blames_hosts: bool = True  # False if `hosts` only holds victims, or a mistake that any host would show
    permanent: bool = False  # another attempt would end in the same way
    signal: int = 0  # that ended the rank or its agent, if orch did not send it
    fingerprint: str = ""  # equal for attempts that ended with the same traceback

    def to_json(self) -> dict[str, Any]:
        values = ((key, getattr(self, key)) for key in _REPORTED)
        return {key: printable(value) if isinstance(value, str) else value for key, value in values}
