"""The verdict on a job that did not succeed."""

from dataclasses import dataclass, field

from . import report
from .text import printable

Kind = report.Kind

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
    # The rest is for orch's own decisions.
    blames_hosts: bool = True  # False if `hosts` only holds victims, or a mistake that any host would show
    permanent: bool = False  # another attempt would end in the same way
    signal: int = 0  # that ended the rank or its agent, if orch did not send it
    fingerprint: str = ""  # equal for attempts that ended with the same traceback

    def to_json(self) -> report.Cause:
        return {
            "kind": self.kind,
            "exit_code": self.exit_code,
            "message": printable(self.message),
            "ranks": self.ranks,
            "hosts": self.hosts,
            "detail": printable(self.detail),
            "next_step": printable(self.next_step),
            "certain": self.certain,
        }
