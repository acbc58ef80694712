"""Proofs about the start of a job: ranks whose claims cannot make one world, and a master that cannot be reached."""

from orch_agent.protocol.evidence import Claim

from .evidence import IN_FLIGHT, Evidence, Finding

_NETWORK = 30.0  # a name or a route may still appear, and a master that thousands call at once drops some


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("localhost", "::1", "::", "0.0.0.0")


def claims(evidence: Evidence) -> dict[int, Claim]:
    return {rank: claim for rank, view in evidence.views.items() if (claim := view["claim"])}


def find_conflict(evidence: Evidence) -> Finding | None:
    """Every rank is blocked, and at one master two claim the same rank or differ on the size of the world."""
    made = claims(evidence)
    if len(made) < evidence.live:
        return None
    meetings: dict[object, dict[int, Claim]] = {}
    for rank, claim in made.items():
        if claim["world_size"] > 1:
            place = evidence.host_of[rank] if is_loopback(claim["address"]) else claim["address"]
            meetings.setdefault((place, claim["port"]), {})[rank] = claim
    for meeting in meetings.values():
        worlds: dict[int, set[int]] = {}
        for claim in meeting.values():
            worlds.setdefault(claim["world_size"], set()).add(claim["rank"])
        clash = len(worlds) > 1 or sum(map(len, worlds.values())) < len(meeting)
        # Several whole worlds may share one store, each under a prefix of its own.
        if clash and any(len(ranks) < size for size, ranks in worlds.items()):
            given = len(evidence.host_of)
            wrong = {rank for rank, claim in meeting.items() if (claim["rank"], claim["world_size"]) != (rank, given)}
            return Finding("claims", {}, frozenset(meeting), IN_FLIGHT / 2, frozenset(wrong or meeting))
    return None


def find_unreachable_master(evidence: Evidence) -> Finding | None:
    """Rank 0 is listening, and a node still gets no answer at the address that its ranks were given."""
    connecting = {
        rank: claim
        for rank, claim in claims(evidence).items()
        if claim["connecting"] and (claim["rank"], claim["world_size"]) == (rank, len(evidence.host_of))
    }
    failing = {rank: problem for rank, problem in evidence.masters.items() if problem and rank in connecting}
    if not failing or 0 not in connecting:
        return None
    hold = _NETWORK if "unreachable" in failing.values() else IN_FLIGHT
    return Finding("master", {}, frozenset([0, *failing]), hold, frozenset(failing))
