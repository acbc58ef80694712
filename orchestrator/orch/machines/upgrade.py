"""Reading the agents of earlier releases, which a new server adopts with their jobs."""

from typing import Any

from orch_agent.protocol import evidence
from orch_agent.protocol import messages as m

_VISIBILITY: tuple[evidence.Visibility, ...] = ("unseen", "stacks", "no_recorder", "full")
_SAME_SIZE = ("all_reduce", "reduce")


def to_evidence(message: m.Message) -> m.Message:
    """For an agent without the capability `evidence`."""
    old: Any = message
    if isinstance(message, m.Beat):
        return message._replace(pulses=[_pulse(*pulse) for pulse in old.pulses])
    if isinstance(message, m.Snapshot):
        return message._replace(view=_snapshot(old.view))
    if isinstance(message, m.Stacks):
        return message._replace(ranks=[_stack(entry) for entry in old.ranks])
    if isinstance(message, m.Outcome):
        last = _snapshot({"issued": message.issued, "closed": message.issued}) if message.issued else None
        return message._replace(error=_error(old.error) if old.error else None, last=last)
    return message


def _pulse(rank: int, visibility: int, collectives: int, serial: int, waiting: bool) -> evidence.Pulse:
    return {
        "rank": rank, "visibility": _VISIBILITY[visibility], "collectives": collectives, "moves": collectives,
        "waiting": waiting, "unfinished": waiting, "snapshot": serial, "master": "",
    }  # fmt: skip


def _snapshot(view: dict[str, Any]) -> evidence.Snapshot:
    """Only what it says of Gloo is proof. On NCCL it could not tell what a host waited for."""
    members, blocked = view.get("groups", {}), view.get("blocked")
    groups: dict[str, evidence.Group] = {
        name: {
            "name": name, "nccl": False, "members": members.get(name, []), "issued": view["issued"].get(name),
            "closed": name in view["closed"],
        }
        for name in (*members, *view["closed"])
    }  # fmt: skip
    calls: list[evidence.Call] = [
        {
            "group": group, "seq": seq, "op": op, "name": op, "size": f"{size} {dtype}" if op in _SAME_SIZE else "",
            "elements": size, "dtype": dtype, "peer": -1, "number": 0, "batch": 0, "done": False,
            "awaited": blocked == "collective", "repeats": view["familiar"],
        }
        for group, seq, op, size, dtype in (view["pending"] if view.get("backend") == "gloo" else ())
    ]  # fmt: skip
    return {
        "groups": groups, "groups_made": 1 << 30, "calls": calls, "traced": True, "unfinished": bool(calls),
        "still": bool(blocked), "wait": "call" if blocked == "collective" else "maybe" if blocked else "",
        "helpers": view.get("helpers", True), "handles": True, "claim": None,
    }  # fmt: skip


def _frames(stack: list[Any]) -> list[evidence.Frame]:
    return [
        {"file": file, "line": line, "function": name, "own": own, "loop": [], "guarded": False}
        for file, line, name, own in stack
    ]


def _stack(entry: dict[str, Any]) -> evidence.Stack:
    lock = entry.get("lock")
    return {
        "rank": entry["rank"], "state": entry["state"], "seen": entry["seen"], "activity": entry.get("doing", ""),
        "threads": [{"name": name, "frames": _frames(stack)} for name, stack in entry.get("threads", [])],
        "lock": {"path": lock[0], "age": lock[1]} if lock else None, "dump": entry.get("dump", ""),
        "issued": {}, "evaluating": False, "error": None, "workers": [], "hidden_work": 0,
    }  # fmt: skip


def _error(error: dict[str, Any]) -> evidence.Error:
    kind, _, message = error["summary"].partition(": ")
    return {
        "state": "crashed", "status": 1, "summary": error["summary"], "traceback": error["traceback"],
        "origin_type": kind, "origin_message": message, "frames": [], "mistake": "", "told": error["told"],
    }  # fmt: skip
