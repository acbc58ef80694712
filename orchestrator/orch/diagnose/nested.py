"""Jobs whose ranks are launchers, such as torchrun under `per_node`. Diagnosis speaks of their workers instead.

The launchers choose the workers' ranks and number, so both are learned from what the nodes report.
"""

from collections.abc import Mapping, Sequence

from orch.model.cause import Cause
from orch.model.scene import Scene
from orch_agent.protocol import messages as m

from . import blame, failure

_UNKNOWN = "an unknown host"


class Roster:
    """The ranks that hang detection watches: the job's own, or the workers for as long as any node has some."""

    def __init__(self, scene: Scene, ranks: Sequence[Sequence[int]]) -> None:
        self.world = 0  # of the workers
        self.scene = self._own_scene = scene
        self.ranks = self._own = ranks  # by node
        self._worlds = [0] * len(ranks)
        self._host_of: dict[int, str] = {}
        self._launcher_of: dict[int, int] = {}

    @property
    def everyone(self) -> Sequence[int]:
        return range(self.world) or [rank for ranks in self._own for rank in ranks]

    def translate(self, node: int, message: m.Message) -> list[m.Message]:
        """What the message says of the watched ranks."""
        if isinstance(message, m.Beat | m.Snapshot | m.Stacks) and message.world != self._worlds[node]:
            self._worlds[node] = message.world
            self._change_world(message.world or max(self._worlds))
        if not self.world:
            return [message]
        current = self._worlds[node] == self.world
        if isinstance(message, m.Beat):
            self._learn(node, [pulse["rank"] for pulse in message.pulses] if current else [])
            return [message if current else message._replace(pulses=[])]
        if isinstance(message, m.Stacks):
            self._learn(node, [stack["rank"] for stack in message.ranks] if current else [])
            return [message if current else message._replace(ranks=[])]
        if isinstance(message, m.Outcome):
            ended = failure.workers(message) if current else []
            return [worker._replace(status=worker.status or int(worker.told)) for worker in ended]
        return [message] if current or not isinstance(message, m.Snapshot) else []

    def _change_world(self, world: int) -> None:
        if world != self.world:
            self.world, self._host_of, self._launcher_of = world, dict.fromkeys(range(world), _UNKNOWN), {}
            self.scene = Scene(self.scene.job, self._host_of, self._launcher_of) if world else self._own_scene
            self.ranks = [[] for _ in self._own] if world else self._own

    def _learn(self, node: int, workers: list[int]) -> None:
        launcher = self._own[node][0]
        if news := [rank for rank in workers if self._launcher_of.get(rank) != launcher]:
            self._launcher_of.update(dict.fromkeys(news, launcher))
            self._host_of.update(dict.fromkeys(news, self._own_scene.host_of[launcher]))
            self.ranks = [*self.ranks[:node], workers, *self.ranks[node + 1 :]]


def verdict(
    cause: Cause,
    failures: Sequence[blame.Failure],
    outcomes: Mapping[int, m.Outcome],
    scene: Scene,
    explanation: Cause | None,
) -> Cause:
    """`cause` is the verdict among the launchers. If it falls on ones that have workers, it is sought among those."""
    if cause is explanation or cause.kind == "node_lost" or not any(outcome.workers for outcome in outcomes.values()):
        return cause
    by_launcher = {rank: failure.workers(outcome) for rank, outcome in outcomes.items()}
    launchers = (item.rank for item in failures if isinstance(item, m.Outcome))
    failed = [worker for rank in launchers for worker in by_launcher[rank] if failure.has_failed(worker)]
    if not failed or not all(by_launcher[rank] for rank in cause.ranks):
        return cause
    launcher_of = {worker.rank: rank for rank, workers in by_launcher.items() for worker in workers}
    inner = Scene(scene.job, {rank: scene.host_of[launcher] for rank, launcher in launcher_of.items()}, launcher_of)
    everyone = {worker.rank: worker for workers in by_launcher.values() for worker in workers}
    return blame.verdict(failed, everyone, inner, explanation)
