"""Which of an attempt's failures caused the others.

Timestamps cannot say: victims often exit before their cause does. So failures are ranked by kind. A rank's own
exception or signal, or a lost node, outranks a bare exit status, which outranks a connection error. Exits that orch
asked for do not count at all.
"""

import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from orch.model.cause import NO_HOST, Cause, Kind, hosts_of
from orch.model.text import count, fold_hosts, name_ranks
from orch_agent.messages import Outcome

UNEVEN_FIX = (
    "Give every rank the same number of batches (DistributedSampler, or drop_last=True), "
    "or wrap the loop in DDP's join()."
)

_BACKEND = re.compile(r"gloo|NCCL|nccl|c10d|TCPStore|Dist(Backend|Network|Store)Error")
_BROKEN = re.compile(
    r"Connection (was likely )?(closed|reset|refused)|Broken pipe|remote process exited|ncclRemoteError|"
    r"(Read|Write) error|[Ff]ailed to recv|[Tt]imed? ?out|Socket closed"
)
_GPU_MEMORY = re.compile(r"OutOfMemoryError|(CUDA|HIP)( error:)? out of memory")
_TRACEBACK = "Traceback (most recent call last):"
_SIGNAL_STEPS = {
    signal.SIGKILL: "orch did not send it and saw no sign of the OOM killer; check dmesg and who else uses the node.",
    signal.SIGSEGV: "Native code crashed; set PYTHONFAULTHANDLER=1 in env to see the Python line.",
    signal.SIGBUS: "This often means that /dev/shm is full; `orch check` shows its size.",
}


@dataclass(frozen=True)
class Loss:
    host: str
    ranks: Sequence[int]
    reason: str
    before_stop: bool


Failure = Outcome | Loss


def own_error(outcome: Outcome) -> bool:
    return bool(outcome.error) and not outcome.error.get("told")


def has_failed(outcome: Outcome) -> bool:
    if outcome.told:
        return own_error(outcome)
    return outcome.status != 0 or not outcome.exited


def is_victim(outcome: Outcome) -> bool:
    """It failed only because a peer went away."""
    if outcome.status in (-signal.SIGKILL, -signal.SIGSEGV):
        return False
    if outcome.error:
        text = str(outcome.error["traceback"])
        # A chain of exceptions began with its first.
        text = _exception_text(text.partition("\n\nDuring handling of")[0].partition("\n\nThe above exception")[0])
    else:
        text = _exception_text(_last_traceback(outcome.tail)) or _last_lines(outcome.tail, 6)
    return bool(_BACKEND.search(text) and _BROKEN.search(text))


def is_behind(issued: Mapping[str, int], peer: Mapping[str, int]) -> bool:
    return any(seq < peer.get(group, 0) for group, seq in issued.items())


def last_output(outcome: Outcome) -> str:
    return _last_lines(outcome.tail, 20)


def signature(outcome: Outcome) -> str:
    """Equal for ranks that failed in the same way."""
    return str(outcome.error.get("traceback") or _last_traceback(outcome.tail))


def verdict(failures: Sequence[Failure], outcomes: Mapping[int, Outcome], host_of: Mapping[int, str]) -> Cause:
    """`failures` is in order of arrival and not empty; `outcomes` has the latest word on each rank."""
    current = [outcomes[failure.rank] if isinstance(failure, Outcome) else failure for failure in failures]
    first = min(current, key=_weight)
    if isinstance(first, Loss):
        return _lost(
            [failure for failure in current if isinstance(failure, Loss) and _weight(failure) == _weight(first)]
        )
    failed = [failure for failure in current if isinstance(failure, Outcome)]
    if _weight(first) > 0 and (cause := _deserter(first, failed, outcomes, host_of)):
        return cause
    cause = _describe(first, _alike(first, outcomes.values()), host_of)
    if is_victim(first):
        message = (
            f"{cause.message.rstrip('.')}; this is a connection error, and orch could not tell which peer caused it"
        )
        step = "Look for a rank that hung or left early in `orch logs`, and check the network between the nodes."
        return replace(cause, message=message, next_step=step, certain=False)
    others: dict[str, list[Outcome]] = {}
    blamed = set(cause.ranks)
    for outcome in failed:
        if outcome.rank not in blamed and _weight(outcome) < 2:
            others.setdefault(signature(outcome) or str(outcome.status), []).append(outcome)
    extra = [_describe(group[0], [o.rank for o in group], host_of) for group in list(others.values())[:3]]
    return replace(
        cause, detail="\n\n".join([cause.detail, *(f"Also, {c.message}\n{c.detail}" for c in extra)]).strip()
    )


def _weight(failure: Failure) -> int:
    if isinstance(failure, Loss):
        return 0 if failure.before_stop else 2
    if is_victim(failure):
        return 3
    return 0 if failure.error or failure.status < 0 or signature(failure) else 1


def _alike(first: Outcome, outcomes: Iterable[Outcome]) -> list[int]:
    mark = signature(first)
    return sorted(
        outcome.rank
        for outcome in outcomes
        if signature(outcome) == mark and (mark or (outcome.status == first.status and not outcome.told))
    )


def _deserter(
    first: Outcome, failed: Sequence[Outcome], outcomes: Mapping[int, Outcome], host_of: Mapping[int, str]
) -> Cause | None:
    """A peer that left without a failure of its own, while `first` still needed it."""
    known = {outcome.rank for outcome in failed}
    gone = [o for o in outcomes.values() if o.rank not in known and (o.left or not o.told)]
    behind = [outcome for outcome in gone if is_behind(outcome.issued, first.issued)]
    suspects = behind or ([o for o in gone if not o.issued or not first.issued] if is_victim(first) else [])
    if not suspects:
        return None
    one = suspects[0]
    if one.error and not is_victim(one) and not one.error["summary"].startswith("KeyboardInterrupt"):
        return _describe(one, _alike(one, suspects), host_of)
    if one.status > 0 and one.status < 128:
        return _describe(one, [o.rank for o in suspects if o.status == one.status], host_of)
    ranks = sorted(outcome.rank for outcome in suspects)
    hosts = hosts_of(ranks, host_of)
    how = "left the process group" if one.told else "exited with status 0"
    if behind:
        done, needed = sum(one.issued.values()), sum(first.issued.get(group, 0) for group in one.issued)
        story = (
            f"{how} after {count(done, 'collective')} while rank {first.rank} was in number {max(needed, done + 1):,}"
        )
        story += ", as happens with uneven batches"
    else:
        story = f"{how}, and then rank {first.rank} lost its connection; that is probably, not surely, the cause"
    detail = f"Last output of rank {one.rank}:\n{last_output(one)}" if one.tail.strip() else ""
    message = f"{name_ranks(ranks)} on {fold_hosts(hosts)} {story}"
    return Cause("exit", 1, message, ranks, hosts, detail, UNEVEN_FIX, certain=bool(behind))


def _describe(outcome: Outcome, ranks: list[int], host_of: Mapping[int, str]) -> Cause:
    hosts = hosts_of(ranks, host_of)
    status = 128 - outcome.status if outcome.status < 0 else outcome.status
    if outcome.told and (outcome.status < 0 or outcome.status > 128):
        status = 1  # it ended by our signal, which says nothing of its own failure
    traceback = signature(outcome).strip()
    detail = traceback or (
        f"Last output of rank {outcome.rank}:\n{last_output(outcome)}" if outcome.tail.strip() else ""
    )
    step = f"Read its output with `orch logs --rank {outcome.rank}`."
    kind: Kind
    if outcome.oom:
        kind, step = "oom", "Use less host memory (fewer data loader workers, less offload), or ask for more."
        where = "its cgroup" if outcome.oom == "cgroup" else "the node"
        story = f"was killed by SIGKILL just as the kernel's OOM killer struck in {where}: out of memory"
    elif outcome.error or (traceback and outcome.status > 0):
        summary = outcome.error.get("summary") or _exception_text(traceback).partition("\n")[0][:400]
        kind, story = "exception", f"raised {summary}"
        step = f"Fix the error above; `orch logs --rank {outcome.rank}` shows what led to it."
        if _GPU_MEMORY.search(summary):
            kind, step = "oom", "Lower the micro-batch size, or use activation checkpointing or a higher ZeRO stage."
        if not outcome.exited:
            story += " (the process stayed alive)"
    elif outcome.status < 0:
        kind, story = "signal", f"was killed by {_signal_name(-outcome.status)}"
        step = _SIGNAL_STEPS.get(-outcome.status, step)  # type: ignore[call-overload]
        if outcome.left and "terminate called without an active exception" in outcome.tail[-200:]:
            step = "torch can abort like this at exit; end the script with dist.destroy_process_group()."
        elif "op.preamble.length" in outcome.tail:
            step = "Gloo aborts like this when ranks call one collective with different sizes; a peer may be the cause."
    else:
        kind, story = "exit", f"exited with status {status}"
        if 128 < status < 160:
            story += f", which is how a shell reports {_signal_name(status - 128)}"
    message = f"{name_ranks(ranks)} on {fold_hosts(hosts)} {story}"
    if len(ranks) > 1:
        message = message.replace(" was killed", " were killed", 1)
    return Cause(kind, status or 1, message, ranks, hosts, detail, step, certain=outcome.oom != "node")


def _lost(losses: Sequence[Loss]) -> Cause:
    hosts = list(dict.fromkeys(loss.host for loss in losses))
    return Cause(
        "node_lost",
        NO_HOST,
        f"{fold_hosts(hosts)} {'was' if len(hosts) == 1 else 'were'} lost: {losses[0].reason}",
        sorted({rank for loss in losses for rank in loss.ranks}),
        hosts,
        by_reason({loss.host: loss.reason for loss in losses}) if len(hosts) > 1 else "",
        "Check the node with `orch check`; restart.max and restart.spares let a job carry on without it.",
    )


def launch_failure(reasons: Mapping[str, str], started: bool) -> Cause:
    detail = by_reason(reasons)
    kinds = len(set(reasons.values()))
    message = detail.partition("\n")[0] if kinds == 1 else f"{fold_hosts(reasons)} could not be reached or prepared"
    step = f"{'' if started else 'No rank was started. '}Fix these hosts or leave them out with --exclude."
    return Cause("launch", NO_HOST, message, [], list(reasons), detail if detail != message else "", step)


def by_reason(reasons: Mapping[str, str]) -> str:
    hosts: dict[str, list[str]] = {}
    for host, reason in reasons.items():
        hosts.setdefault(reason, []).append(host)
    # Few hosts are spelled out, so that searching for one finds it.
    return "\n".join(
        f"{fold_hosts(names) if len(names) > 4 else ', '.join(names)}: {reason}" for reason, names in hosts.items()
    )


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _last_lines(text: str, most: int) -> str:
    lines = [line.rstrip("\r").rpartition("\r")[2][-500:] for line in text.rstrip().split("\n")[-most:]]
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", "\n".join(lines))


def _last_traceback(tail: str) -> str:
    """For a rank without a probe: a traceback that its output ends with, and not one that it logged and got over."""
    if _TRACEBACK not in tail:
        return ""
    text = re.sub(r"(?m)^\[rank\d+\]: ?", "", tail[tail.rindex(_TRACEBACK) :])
    return text if _exception_text(text).count("\n") < 1 else ""


def _exception_text(traceback: str) -> str:
    """What follows the frames."""
    return re.sub(r"\A.*\n(?: .*\n)*", "", traceback).strip()
