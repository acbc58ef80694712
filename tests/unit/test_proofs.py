"""The proofs against a model that runs random schedules of collectives.

The model has hosts that run ahead of their devices, calls that are synchronous or async, and pauses. Wherever it rests,
a finding must mean that the schedule can never finish, and a schedule that can never finish must give a finding.
"""

import random
from collections import Counter
from dataclasses import dataclass, field

from orch.diagnose import judge
from orch.diagnose.evidence import KERNEL, Evidence
from orch_agent.probe.snapshot import runs

OPS = ("all_reduce", "broadcast", "all_gather")
BLOCKING = {"barrier": "call", "synchronize": "device", "item": "maybe"}


@dataclass
class Launch:
    group: str  # empty for a kernel
    seq: int = 0
    op: str = ""
    after: list = field(default_factory=list)  # what its stream has before it
    done: bool = False


class Rank:
    def __init__(self, steps):
        self.steps, self.launches, self.stream, self.handles = list(steps), [], [], []
        self.issued = Counter()
        self.awaited = None

    @property
    def step(self):
        return self.steps[0][0] if self.steps else "exited"

    def launch(self, group, op):
        self.issued[group] += 1
        before = [earlier for earlier in self.launches if earlier.group == group][-1:]
        self.launches.append(Launch(group, self.issued[group], op, self.stream + before))
        return self.launches[-1]

    def advance(self, nccl):
        """False if the host is blocked or pausing."""
        kind, *details = self.steps[0] if self.steps else ("exited",)
        if kind == "async":
            self.handles.append(self.launch(*details))
        elif kind == "sync" and nccl:
            self.stream = [self.launch(*details)]
        elif kind in ("barrier", "sync"):
            if not self.awaited:
                self.awaited = self.launch(details[0], "all_reduce" if kind == "barrier" else details[1])
                return True
            if not self.awaited.done:
                return False
            self.awaited = None
        elif kind == "kernel":
            self.launches.append(Launch("", after=self.stream))
            self.stream = self.launches[-1:]
        elif kind == "wait" and nccl:
            self.stream, self.handles = self.stream + self.handles, []
        elif kind in ("item", "synchronize", "wait", "destroy"):
            needed = self.stream if kind == "item" else self.handles if kind == "wait" else self.launches
            if not all(launch.done for launch in needed):
                return False
            self.handles = [] if kind == "wait" else self.handles
        else:
            return False
        self.steps.pop(0)
        return True


class World:
    def __init__(self, groups, schedules, nccl):
        self.groups, self.ranks, self.nccl = groups, [Rank(steps) for steps in schedules], nccl

    def settle(self):
        while any([*(rank.advance(self.nccl) for rank in self.ranks), *map(self.finish, self.groups)]):
            pass

    def finish(self, group):
        heads = [
            next((x for x in self.ranks[r].launches if x.group == group and not x.done), None)
            for r in self.groups[group]
        ]
        ready = all(head and all(before.done for before in head.after) for head in heads)
        if not ready or len({head.op for head in heads}) > 1:
            return False
        for head in heads:
            head.done = True
        return True

    def pauses(self):
        """Ways to let time pass."""
        for rank in self.ranks:
            if rank.step == "sleep":
                yield "sleep", lambda rank=rank: rank.steps.pop(0)
            for launch in rank.launches:
                if not launch.group and not launch.done and all(before.done for before in launch.after):
                    yield "kernel", lambda launch=launch: setattr(launch, "done", True)

    def snapshot(self, number):
        rank = self.ranks[number]
        calls = [
            {"group": x.group, "seq": x.seq, "op": x.op, "name": x.op, "size": "", "elements": 1, "dtype": "Float"}
            | {"peer": -1, "number": 0, "batch": 0, "done": x.done, "awaited": x is rank.awaited, "repeats": 0}
            for x in rank.launches
            if x.group
        ]
        unfinished = any(not call["done"] for call in calls)
        wait = "call" if rank.awaited else BLOCKING.get(rank.step, "maybe" if rank.step in ("wait", "destroy") else "")
        closed = rank.step in ("destroy", "exited")
        groups = {
            name: {
                "name": name,
                "nccl": self.nccl,
                "members": runs(ranks),
                "issued": rank.issued[name],
                "closed": closed,
            }
            for name, ranks in self.groups.items()
            if number in ranks
        }
        return {"groups": groups, "groups_made": len(self.groups), "calls": calls, "traced": True, "still": True} | {
            "unfinished": unfinished, "wait": wait * unfinished, "helpers": False, "handles": bool(rank.handles),
            "claim": None,
        }  # fmt: skip

    def findings(self, unheard=None):
        views = {number: self.snapshot(number) for number in range(len(self.ranks))}
        exited = {number: views.pop(number) for number, rank in enumerate(self.ranks) if rank.step == "exited"}
        live = len(views)
        views.pop(unheard, None)
        return judge.prove(Evidence(views, exited, live, dict.fromkeys(range(len(self.ranks)), "n1")))


def schedules(lot, nccl):
    size = lot.randint(2, 4)
    groups = {"0": list(range(size))}
    groups |= {str(n): sorted(lot.sample(range(size), lot.randint(2, size))) for n in range(1, lot.randint(2, 4))}
    steps = [[] for _ in range(size)]
    opposite = False
    for _ in range(lot.randint(2, 8)):
        kind = lot.choice(["sync", "sync", "barrier", "async"])
        calls = [(kind, name, lot.choice(OPS)) for name in lot.sample(list(groups), 2 if kind == "async" else 1)]
        for number, own in enumerate(steps):
            mine = [call for call in calls if number in groups[call[1]]]
            if len(mine) == 2 and lot.random() < 0.5:
                mine.reverse()
                opposite = True
            for call in mine:
                extras = [("sleep",), ("kernel",), ("item",)] if nccl else [("sleep",)]
                own += [call, *lot.sample(extras, lot.randint(0, len(extras)))]
            own += [("wait",)] * (kind == "async") + [("synchronize",)] * (nccl and lot.random() < 0.2)
    mistake = lot.choice(["", "", "skip", "swap", "change", "leave"])
    own = lot.choice(steps)
    calls = [at for at, step in enumerate(own) if step[0] in ("sync", "barrier")]
    if mistake and calls:
        at = lot.choice(calls)
        if mistake == "skip":
            del own[at]
        elif mistake == "swap":
            other = lot.choice(calls)
            own[at], own[other] = own[other], own[at]
        elif mistake == "change":
            own[at] = ("sync", own[at][1], "reduce")
        else:
            del own[at:]
    return groups, [[*own, ("destroy",)] for own in steps], opposite or mistake == "swap"


def test_a_finding_means_a_deadlock_and_a_deadlock_gives_a_finding():
    seen = Counter()
    for seed in range(2500):
        lot, nccl = random.Random(seed), seed % 3 > 0
        groups, steps, orders_differ = schedules(lot, nccl)
        world, early = World(groups, steps, nccl), []
        while True:
            world.settle()
            if not (pauses := list(world.pauses())):
                break
            # The one thing that a proof may mistake is opposite orders behind a kernel that outlasts its hold.
            excused = orders_differ and any(kind == "kernel" for kind, _ in pauses)
            found = world.findings(unheard=lot.choice([None, None, 0, 1]))
            early += [finding for finding in found if not (excused and finding.hold == KERNEL)]
            lot.choice(pauses)[1]()
        if all(rank.step == "exited" for rank in world.ranks):
            assert not early and not world.findings(), (seed, early)
            seen["healthy"] += 1
        elif found := world.findings():
            seen.update((finding.proof, finding.hold == KERNEL, nccl) for finding in found)
        else:
            # A rank that holds a handle may have issued its calls as async ones, so their order proves nothing.
            assert any(rank.handles for rank in world.ranks), seed
            seen["unproven"] += 1
    proofs = [(proof, False, nccl) for proof in ("divergence", "gone", "cycle") for nccl in (False, True)]
    assert all(seen[kind] >= 10 for kind in (*proofs, ("cycle", True, True))), seen
    assert seen["healthy"] > 1000 and seen["unproven"] < 25, seen
