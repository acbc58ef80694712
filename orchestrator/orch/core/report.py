"""The report: the one document that describes a job. It never holds environment values."""

from typing import Any

from orch.diagnose import failure
from orch.model.text import fold_hosts, printable
from orch_agent.messages import Outcome

from .attempt import Node
from .hosts import Host
from .job import Job
from .plan import Plan

FORMAT = 1

Report = dict[str, Any]


def build(job: Job) -> Report:
    attempt = job.attempt
    cause = job.cause if job.finished else attempt.cause
    blamed = set(cause.ranks if cause else ())
    killed = [node.seat.host.name for node in attempt.nodes if node.killed]
    return {
        "format": FORMAT,
        "id": job.launch.id,
        "name": printable(job.launch.spec.title),
        "state": job.state,
        "exit_code": (cause.exit_code if cause else 0) if job.finished else None,
        "attempts": 0 if job.queued else attempt.plan.attempt,
        "world_size": attempt.plan.world_size,
        "cause": cause and cause.to_json(),
        "nodes": [
            {
                "host": node.seat.host.name,
                "ranks": list(node.seat.ranks),
                "cleanup": node.cleanup,
                "pids": node.unkillable,
                "slots": list(node.seat.host.slots),
                "workdir": printable(node.workdir),
                "states": [_rank_state(job, node, attempt.outcomes.get(r), r in blamed) for r in node.seat.ranks],
            }
            for node in attempt.nodes
        ],
        "kill": {"hosts": killed, "message": f"KILL was needed on {fold_hosts(killed)}"} if killed else None,
        "master": attempt.master and {"addr": attempt.master[0], "port": attempt.master[1]},
        "spares": [host.name for host in job.spares],
        "history": [
            {"attempt": past.number, "hosts": past.hosts, "cause": past.cause.to_json()} for past in job.history
        ],
        "detached": not job.launch.attached,
    }


def _rank_state(job: Job, node: Node, outcome: Outcome | None, blamed: bool) -> str:
    if node.lost and (outcome is None or outcome.told):
        return "lost"
    if blamed:
        return "failed"
    if outcome is None:
        if node.cleanup:
            return "lost" if node.cleanup == "unreachable" else "stopped"
        return "pending" if not node.pids else "stopping" if job.state == "stopping" else "running"
    if failure.has_failed(outcome):
        return "victim" if failure.read(outcome).victim else "failed"
    return "stopped" if outcome.told else "succeeded"


def planned(job: Job) -> Report:
    """For --dry-run: each node's argv, and where its variables come from, without their values."""
    report: Report = build(job) | {"state": "planned"}
    plan = job.attempt.plan
    for entry, seat in zip(report["nodes"], plan.seats, strict=True):
        order = plan.prepare(seat)
        _, arguments, variables = plan.start(seat, "", 0).ranks[0]
        program = [order.python, *order.argv] if order.needs_python else order.argv
        sources = _sources(plan, seat.host) | dict.fromkeys(["CUDA_VISIBLE_DEVICES", *variables], "orch")
        entry |= {"workdir": order.workdir, "argv": program + arguments, "env": sources}
        entry |= {"user": seat.host.user, "port": seat.host.port}
    return report


def _sources(plan: Plan, host: Host) -> dict[str, str]:
    sources: dict[str, str] = {}
    for source, (kind, first, *_) in plan.layers(host):
        if kind in ("set", "default"):
            sources |= dict.fromkeys(first, source)
        elif kind == "expand":
            sources[first] = source
    return sources
