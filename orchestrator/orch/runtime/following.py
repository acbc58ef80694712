"""A job's output as it is stored, attempt after attempt, for `orch logs` and the Python API."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from orch.model.report import Report, is_over

from .client import Client, Unreachable

T = TypeVar("T")
_FIRST_TAIL, _LONGEST_TAIL = 1 << 20, 512 << 20


@dataclass(frozen=True)
class CaughtUp:
    """All that was stored by the time of `report` has been given."""

    report: Report
    attempt: int


def read(
    client: Client,
    first: Report,
    attempt: int | None,
    follow: bool,
    output: Callable[[Report, int], Iterator[T | None]],
) -> Iterator[T | CaughtUp]:
    """`output` gives one attempt's, with None whenever there is no more."""
    current = max(first["attempts"], 1) if attempt is None else attempt
    source, report = output(first, current), first
    for report in client.watch(first):
        while True:
            while (piece := next(source)) is not None:
                yield piece
            yield CaughtUp(report, current)
            if report["attempts"] <= current or attempt or not follow:
                break
            current += 1
            source = output(report, current)
        if not follow or report["attempts"] > current:
            return
    if not is_over(report):
        raise Unreachable(f"the server of job {report['id']} has stayed away, so its nodes have stopped it")


def last_lines(wanted: int, output: Callable[[int], Iterator[bytes | None]]) -> Iterator[bytes | None]:
    """`output` begins so many bytes before the end. This gives the last lines of that, and then all that follows."""
    size, shorter = _FIRST_TAIL, -1
    while True:
        source, text = output(size), bytearray()
        while (data := next(source)) is not None:
            text += data
        if text.count(b"\n") > wanted or len(text) <= shorter or size >= _LONGEST_TAIL:
            break
        size, shorter = size * 8, len(text)
    yield b"\n".join(text.split(b"\n")[-wanted - text.endswith(b"\n") :]) if wanted else b""
    yield from source
