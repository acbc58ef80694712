"""A pool's bookings: first in, first out, all slots or none. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from orch.model.hosts import Host
from orch.model.report import Queue
from orch.model.text import InputError, count

_MOST_NAMED = 5


@dataclass(frozen=True)
class Request:
    """Either any nodes of the pool, or the hosts of a hostfile. Hosts outside the pool are not booked."""

    nodes: int = 0
    hosts: Sequence[Host] = ()
    exact: bool = False  # a filter named these very slots; otherwise any free ones will do
    slots: int = 0  # on each of `nodes`; 0 for all that it has


class Pool:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self.hosts = {host.name: host for host in hosts}
        self.booked: dict[str, dict[int, str]] = {name: {} for name in self.hosts}  # the job in each slot
        self._queue: dict[str, Request] = {}  # a job keeps its place until it is released, in case it is put back
        self._waiting: set[str] = set()

    def check(self, request: Request) -> None:
        """Refuse what could never start, since it would block the queue for ever."""
        if request.nodes > len(self.hosts):
            fix = "ask for fewer" if self.hosts else "give a hostfile, or start the server with --pool"
            raise InputError(f"nodes: {request.nodes} are asked for, but the pool has {len(self.hosts)}; {fix}")
        if request.nodes > len(self.large_enough(request)):
            wanted = f"{count(request.nodes, 'node')} with {request.slots}"
            raise InputError(f"slots: the pool does not have {wanted}; ask for fewer")
        for host in request.hosts:
            if (own := self.hosts.get(host.name)) and not set(host.slots) <= set(own.slots):
                raise InputError(f"{host.name} has only {len(own.slots)} slots in the pool; ask for fewer")

    def enqueue(self, job: str, request: Request) -> None:
        self._queue[job] = request
        self._waiting.add(job)

    def put_back(self, job: str) -> None:
        """A job that was admitted waits again, in its old place."""
        self.unbook(job)
        if job in self._queue:
            self._waiting.add(job)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def standing(self, job: str) -> Queue:
        """Of a job that has not started."""
        if job not in self._waiting:
            return {"waits_for": "nodes" if job in self._queue else "pool", "place": None, "behind": []}
        line = [other for other in self._queue if other in self._waiting]
        if ahead := line.index(job):
            return {"waits_for": "turn", "place": ahead + 1, "behind": [line[ahead - 1]]}
        request = self._queue[job]
        hosts = request.hosts or self.large_enough(request)
        holders = dict.fromkeys(owner for host in hosts for owner in self.booked.get(host.name, {}).values())
        return {"waits_for": "slots", "place": 1, "behind": list(holders)[:_MOST_NAMED]}

    def large_enough(self, request: Request) -> list[Host]:
        return [host for host in self.hosts.values() if len(host.slots) >= request.slots]

    def has_good(self, job: str, bad: Collection[str]) -> bool:
        request = self._queue[job]
        return sum(host.name not in bad for host in self.large_enough(request)) >= request.nodes

    def hold(self, job: str, hosts: Sequence[Host]) -> None:
        for host in hosts:
            if host.name in self.booked:
                self.booked[host.name].update(dict.fromkeys(host.slots, job))

    def release(self, job: str, keep: Collection[str] = ()) -> None:
        self._queue.pop(job, None)
        self._waiting.discard(job)
        self.unbook(job, keep)

    def unbook(self, job: str, keep: Collection[str] = ()) -> None:
        for name, slots in self.booked.items():
            if name not in keep:
                self.booked[name] = {slot: owner for slot, owner in slots.items() if owner != job}

    def admit(self, bad: Collection[str] = ()) -> list[tuple[str, tuple[Host, ...]]]:
        """Book for the jobs at the head of the queue."""
        admitted = []
        for job, request in self._queue.items():
            if job not in self._waiting:
                continue
            hosts = self._draw(request, bad) if request.nodes else self._fit(request)
            if not hosts:
                break
            self._waiting.remove(job)
            self.hold(job, hosts)
            admitted.append((job, hosts))
        return admitted

    def _draw(self, request: Request, bad: Collection[str]) -> tuple[Host, ...]:
        large = self.large_enough(request)
        good = [host for host in large if host.name not in bad]
        # Bad nodes are used only by a job that could not run without them.
        eligible = good if len(good) >= request.nodes else sorted(large, key=lambda host: host.name in bad)
        fitting = []
        for host in eligible:
            free, wanted = [s for s in host.slots if s not in self.booked[host.name]], request.slots or len(host.slots)
            if len(free) >= wanted:
                fitting.append(
                    (
                        host.name in bad,
                        len(free) - wanted,
                        replace(host, slots=free[:wanted]) if request.slots else host,
                    )
                )
        fitting.sort(key=lambda fit: fit[:2])  # the fullest first, which keeps whole nodes free
        return tuple(host for _, _, host in fitting[: request.nodes]) if len(fitting) >= request.nodes else ()

    def _fit(self, request: Request) -> tuple[Host, ...]:
        hosts = []
        for host in request.hosts:
            if own := self.hosts.get(host.name):
                free = [slot for slot in (host if request.exact else own).slots if slot not in self.booked[host.name]]
                if len(free) < len(host.slots):
                    return ()
                host = replace(
                    host, slots=free[: len(host.slots)], user=host.user or own.user, port=host.port or own.port
                )
            hosts.append(host)
        return tuple(hosts)
