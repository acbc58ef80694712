"""Finding a rank that keeps arriving last at collectives."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

_LATE = 0.02  # seconds; well above the error in the clock offsets
_TIMES = 5
_SHARE = 0.8  # of the collectives at which anybody was late
_COST = 0.1  # of the time observed


@dataclass(frozen=True)
class Straggler:
    rank: int
    seconds: float  # its median lateness
    times: int


def find(arrivals: Mapping[int, Mapping[int, float]]) -> Straggler | None:
    """`arrivals` gives, for each rank of one group, its time at each sequence number, on a common clock."""
    if len(arrivals) < 2:
        return None
    common = sorted(set.intersection(*(set(times) for times in arrivals.values())))
    late: list[tuple[int, float]] = []
    for seq in common:
        *others, (last, rank) = sorted((times[seq], rank) for rank, times in arrivals.items())
        if (by := last - others[len(others) // 2][0]) >= _LATE:
            late.append((rank, by))
    if not late:
        return None
    ((rank, times),) = Counter(rank for rank, _ in late).most_common(1)
    delays = [by for who, by in late if who == rank]
    span = arrivals[rank][common[-1]] - arrivals[rank][common[0]]
    if times < _TIMES or times < _SHARE * len(late) or sum(delays) < _COST * span:
        return None
    return Straggler(rank, median(delays), times)
