"""The rules that prove a deadlock, as a pure function of snapshots (see orch_agent.probe.recorder).

Missing data proves nothing: a rank without a fresh snapshot is assumed to be working, and about to issue whatever
its peers wait for.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orch.model.cause import HUNG, Cause, hosts_of
from orch.model.text import count, fold_hosts, name_ranks

from .blame import UNEVEN_FIX
from .stacks import format_frames, user_line

View = Mapping[str, Any]
Slot = tuple[str, int]  # a group and a sequence number

_SAME_SIZE = ("all_reduce", "broadcast", "all_gather", "reduce")  # other collectives may differ in size by design
_TRAINING = ("backward", "_engine_run_backward", "_sync_buffers", "_rebuild_buckets", "_pre_forward")
_LIGHTNING_LOOP = "loops/training_epoch_loop.py"
_ORDER_FIX = "Make every rank call the same collectives in the same order; look for one under a rank-dependent `if`."


@dataclass(frozen=True)
class Evidence:
    views: Mapping[int, View]  # fresh snapshots
    exited: Mapping[int, Mapping[str, int]]  # what each rank that exited had issued
    live: int  # how many ranks still run
    host_of: Mapping[int, str]


@dataclass(frozen=True)
class Finding:
    cause: Cause
    witnesses: frozenset[int]  # the ranks whose snapshots it rests on
    may_kill: bool


def find(evidence: Evidence) -> Finding | None:
    waiting = {rank: view for rank, view in evidence.views.items() if view["blocked"] and view["pending"]}
    # A wait() or backward may be waiting for something unrecorded, such as a recv. That is ruled out only if no rank
    # is left to send it.
    closed = sum(1 for rank, view in evidence.views.items() if view["closed"] and rank not in waiting)
    if len(waiting) + closed < evidence.live:
        waiting = {rank: view for rank, view in waiting.items() if view["blocked"] != "sync"}
    if not waiting:
        return None
    absent = _absentees(waiting, evidence)
    return _member_gone(waiting, absent, evidence) or _mismatch(waiting, evidence) or _cycle(waiting, absent, evidence)


def _slots(view: View) -> list[Slot]:
    return [(op[0], op[1]) for op in view["pending"]]


def _absentees(waiting: Mapping[int, View], evidence: Evidence) -> dict[Slot, set[int]]:
    """For each pending collective, the members that are known not to have issued it."""
    absent: dict[Slot, set[int]] = {}
    for view in waiting.values():
        for group, seq in _slots(view):
            if (group, seq) not in absent:
                members = (rank for run in view["groups"][group] for rank in range(*run))
                absent[group, seq] = {rank for rank in members if _issued(rank, evidence).get(group, seq) < seq}
    return absent


def _issued(rank: int, evidence: Evidence) -> Mapping[str, int]:
    view = evidence.views.get(rank)
    return view["issued"] if view else evidence.exited.get(rank, {})


def _member_gone(waiting: Mapping[int, View], absent: dict[Slot, set[int]], evidence: Evidence) -> Finding | None:
    for slot, ranks in absent.items():
        gone = {r for r in ranks if r not in evidence.views or slot[0] in evidence.views[r]["closed"]}
        stuck = {rank: view for rank, view in waiting.items() if slot in _slots(view)} if gone else {}
        if not stuck:
            continue
        exited = not gone & evidence.views.keys()
        sides = _sides(stuck)
        story = f"{'exited' if exited else 'destroyed the process group'}, while {_waits(sides[0], stuck)}"
        cause = _cause(gone, f"{story}, as happens with uneven batches", sides, stuck, UNEVEN_FIX, evidence)
        return Finding(cause, frozenset(stuck.keys() | gone & evidence.views.keys()), exited or _on_gloo(stuck))
    return None


def _mismatch(waiting: Mapping[int, View], evidence: Evidence) -> Finding | None:
    calls: dict[Slot, dict[object, list[int]]] = {}
    for rank, view in waiting.items():
        for group, seq, op, elements, dtype in view["pending"]:
            shape = (op, elements, dtype) if op in _SAME_SIZE else op
            calls.setdefault((group, seq), {}).setdefault(shape, []).append(rank)
    for slot, shapes in sorted(calls.items()):
        if len(shapes) > 1:
            involved = {rank: _from(waiting[rank], slot) for ranks in shapes.values() for rank in ranks}
            return _disagreement(involved, involved, evidence)
    return None


def _from(view: View, slot: Slot) -> View:
    return {**view, "pending": view["pending"][_slots(view).index(slot) :]}


def _cycle(waiting: Mapping[int, View], absent: dict[Slot, set[int]], evidence: Evidence) -> Finding | None:
    # The largest set in which everything that a rank waits for needs another rank of the set.
    stuck = {rank for rank, view in waiting.items() if not view["helpers"]}
    while True:
        doomed = {slot for slot, ranks in absent.items() if not ranks.isdisjoint(stuck)}
        still = {rank for rank in stuck if doomed.issuperset(_slots(waiting[rank]))}
        if still == stuck:
            break
        stuck = still
    # Ranks that nobody waits for are only queued behind the cycle.
    core = stuck
    while True:
        needed = set().union(*(absent[slot] for slot in {slot for rank in core for slot in _slots(waiting[rank])}))
        if core <= needed:
            break
        core = core & needed
    if not core:
        return None
    return _disagreement({rank: waiting[rank] for rank in core}, {rank: waiting[rank] for rank in stuck}, evidence)


def _disagreement(core: Mapping[int, View], stuck: Mapping[int, View], evidence: Evidence) -> Finding:
    """Blame the side that broke its own pattern of collectives; failing that the smaller; failing that all."""
    sides = _sides(core)
    scores = [(max(core[rank]["familiar"] for rank in side), len(side)) for side in sides]
    odd = [side for side, score in zip(sides, scores, strict=True) if score == min(scores)]
    rest = [side for side in sides if side not in odd]
    culprits = {rank for side in odd for rank in side}
    fix = _ORDER_FIX
    if not rest:
        story = "wait for each other: " + "; ".join(_waits(side, core) for side in sides[:3])
    else:
        first = core[odd[0][0]]
        story = f"went to {_call(first)} at {user_line(first['stack'])}, while {_waits(rest[0], core)}"
        if _in_training(core[rest[0][0]]) and not _in_training(first):
            story += "; the likely cause is uneven batches"
            fix = f"{UNEVEN_FIX} If the batches are even, look for a collective that only some ranks call."
        elif not _in_training(first) and core[rest[0][0]]["familiar"] > first["familiar"]:
            fix += " Uneven batches do this too: give every rank the same number."
    return Finding(_cause(culprits, story, _sides(stuck), stuck, fix, evidence), frozenset(stuck), _on_gloo(stuck))


def _on_gloo(views: Mapping[int, View]) -> bool:
    """The rules have not been seen to hold on NCCL, so there they only warn."""
    return all(view["backend"] == "gloo" for view in views.values())


def _in_training(view: View) -> bool:
    return any(name in _TRAINING or path.endswith(_LIGHTNING_LOOP) for path, _, name, _ in view["stack"])


def _sides(views: Mapping[int, View]) -> list[list[int]]:
    sides: dict[object, list[int]] = {}
    for rank in sorted(views):
        sides.setdefault((*views[rank]["pending"][0], user_line(views[rank]["stack"])), []).append(rank)
    return sorted(sides.values(), key=len, reverse=True)


def _call(view: View) -> str:
    _, _, op, elements, dtype = view["pending"][0]
    return f"{op} of {count(elements, f'{dtype.lower()} value')}" if elements and op != "barrier" else str(op)


def _waits(side: list[int], views: Mapping[int, View]) -> str:
    view = views[side[0]]
    return f"{name_ranks(side)} wait{'s' if len(side) == 1 else ''} in {_call(view)} at {user_line(view['stack'])}"


def _cause(
    culprits: set[int], story: str, sides: list[list[int]], views: Mapping[int, View], fix: str, evidence: Evidence
) -> Cause:
    ranks = sorted(culprits)
    hosts = hosts_of(ranks, evidence.host_of)
    blocks = []
    for side in sides[:8]:
        group, seq, *_ = views[side[0]]["pending"][0]
        blocks.append(
            f"{_waits(side, views)} (number {seq} of group {group})\n{format_frames(views[side[0]]['stack'])}"
        )
    message = f"deadlock: {name_ranks(ranks)} on {fold_hosts(hosts)} {story}"
    return Cause("deadlock", HUNG, message, ranks, hosts, "\n\n".join(blocks), fix)
