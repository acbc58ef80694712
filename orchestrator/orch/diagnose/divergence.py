"""Proof: two ranks have issued different collectives under one number of one group.

A communicator runs its calls in the order of issue, so nothing that the hosts do later can repair it.
"""

from orch_agent.protocol.evidence import Call

from .evidence import BRIEF, IN_FLIGHT, Evidence, Finding


def find(evidence: Evidence) -> Finding | None:
    groups: dict[str, dict[int, dict[int, Call]]] = {}
    for rank, view in (*evidence.views.items(), *evidence.exited.items()):
        for call in view["calls"] if view else ():
            if call["seq"]:
                groups.setdefault(call["group"], {}).setdefault(call["seq"], {})[rank] = call
    findings = [found for _, slots in sorted(groups.items()) if (found := _first_difference(slots, evidence))]
    return min(findings, key=lambda finding: finding.proof == "corruption", default=None)


def _first_difference(slots: dict[int, dict[int, Call]], evidence: Evidence) -> Finding | None:
    for seq, calls in sorted(slots.items()):
        known = {rank: call for rank, call in calls.items() if call["op"]}
        ops, sizes = ({call[field] for call in known.values()} - {""} for field in ("op", "size"))
        if len(ops) > 1 or len(sizes) > 1:
            return _finding(known, seq == 1 or known.keys() <= slots.get(seq - 1, {}).keys(), evidence)
        if len({bool(call["batch"]) for call in calls.values()}) > 1:
            return None  # one rank launched as a batch what another launched singly, so their numbers now differ
    return None


def _finding(calls: dict[int, Call], earlier_agree: bool, evidence: Evidence) -> Finding | None:
    witnesses = frozenset(calls.keys() & evidence.views.keys())
    finished = [call["done"] for call in calls.values()]
    if any(finished) and not earlier_agree:
        return None
    if all(finished):
        return Finding("corruption", calls, witnesses, 0)
    # Nothing but a wait makes a rank depend on a call of Gloo's, while NCCL's holds up the device.
    stuck = [
        rank
        for rank in witnesses
        if not calls[rank]["done"] and (evidence.on_nccl(rank, calls[rank]) or evidence.views[rank]["wait"])
    ]
    return Finding("divergence", calls, witnesses, IN_FLIGHT if any(finished) else BRIEF) if stuck else None
