"""What the probes of one attempt have shown, and since when. Pure; the rules themselves are in their own modules."""

from dataclasses import dataclass
from typing import Any

from orch_agent import messages as m

from . import deadlock, straggler

_HOLD = 1.0  # every witness must confirm its snapshot this long after a finding first appears
_FRESH = 2.0


@dataclass(frozen=True, slots=True)
class _Rank:
    sight: int = m.UNSEEN
    collectives: int = 0
    serial: int = 0
    heard: float = 0.0


class Watch:
    def __init__(self, plan: Any, now: float) -> None:
        self.plan = plan
        self.ranks = {rank: _Rank() for seat in plan.seats for rank in seat.ranks}  # those still running
        self.exited: dict[int, dict[str, int]] = {}
        self.progressed = now
        self.collectives = 0
        self._waiting: set[int] = set()
        self._snapshots: dict[int, m.Snapshot] = {}
        self._judged: object = None
        self._finding: deadlock.Finding | None = None
        self._suspicion: tuple[object, float] = (None, now)
        self._offsets: dict[int, float] = {}
        self._arrivals: dict[str, dict[int, dict[int, float]]] = {}

    @property
    def waiting(self) -> set[int]:
        return self._waiting & self.ranks.keys()

    def hear(self, node: int, message: m.Message, now: float) -> None:
        if isinstance(message, m.Beat):
            self._beat(node, message, now)
        elif isinstance(message, m.Snapshot):
            self._snapshots[message.rank] = message
        elif isinstance(message, m.Outcome) and message.exited and message.rank in self.ranks:
            del self.ranks[message.rank]
            self.exited[message.rank], self.progressed = message.issued, now
            self._snapshots.pop(message.rank, None)
            self._waiting.discard(message.rank)
        elif isinstance(message, m.Arrivals) and node in self._offsets:
            times = {seq: time + self._offsets[node] for seq, time in enumerate(message.times, message.first_seq)}
            self._arrivals.setdefault(message.group, {})[message.rank] = times

    def _beat(self, node: int, beat: m.Beat, now: float) -> None:
        # The quickest beat gives the best offset. It may creep, so that a drifting clock is followed.
        self._offsets[node] = min(now - beat.wall, self._offsets.get(node, float("inf")) + 0.0005)
        for number, sight, collectives, serial, waiting in beat.pulses:
            if (rank := self.ranks.get(number)) is None:
                continue
            if collectives != rank.collectives:
                self.progressed, self.collectives = now, max(self.collectives, collectives)
            self.ranks[number] = _Rank(sight, collectives, serial, now)
            (self._waiting.add if waiting else self._waiting.discard)(number)
        # Output is all the progress that a job without collectives shows, but a job that hangs can print too.
        if beat.importing or (beat.wrote and not self._waiting):
            self.progressed = now

    def deadlock(self, now: float) -> deadlock.Finding | None:
        """A finding that has held."""
        fresh = {
            number: snapshot.serial
            for number, snapshot in self._snapshots.items()
            if (rank := self.ranks.get(number)) and rank.serial == snapshot.serial and now - rank.heard < _FRESH
        }
        if (fresh, len(self.exited)) != self._judged:
            self._judged = fresh, len(self.exited)
            views = {number: self._snapshots[number].view for number in fresh}
            live = self.plan.world_size - len(self.exited)
            self._finding = deadlock.find(deadlock.Evidence(views, self.exited, live, self.plan.host_of))
        finding = self._finding
        basis = finding and {number: self.ranks[number].serial for number in finding.witnesses}
        if basis != self._suspicion[0]:
            self._suspicion = basis, now
        if finding and all(self.ranks[number].heard >= self._suspicion[1] + _HOLD for number in finding.witnesses):
            return finding
        return None

    def take_straggler(self) -> straggler.Straggler | None:
        """Judge the arrivals heard since the last call."""
        found = [straggler.find(group) for group in self._arrivals.values()]
        self._arrivals = {}
        return max(filter(None, found), key=lambda late: late.seconds, default=None)
