"""Putting an unproven hang into words, from the stacks of all running ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

from orch.model.cause import HUNG, Cause, hosts_of
from orch.model.text import duration, fold_hosts, name_ranks

from . import stacks

Entry = Mapping[str, Any]

_WAITS = {"collective": "a collective", "sync": "a collective", "p2p": "a send or recv", "joining": "start-up"}


def describe(
    entries: Sequence[Entry], pulses_waiting: set[int], host_of: Mapping[int, str], exited: int, seconds: float
) -> Cause:
    def waits(entry: Entry) -> bool:
        return not stacks.condition(entry) and (entry.get("doing") in _WAITS or entry["rank"] in pulses_waiting)

    halted = [entry for entry in entries if entry["state"] in "TtD"]
    locked = [entry for entry in entries if entry.get("lock")]
    working = [entry for entry in entries if not waits(entry)]
    # A rank that is compiling holds the lock rightly, and is the late one.
    building = [entry for entry in working if any("cpp_extension" in f[0] for f in stacks.main_frames(entry)[-8:])]
    late = halted or [entry for entry in building if not entry.get("lock")] or locked or working or entries
    waiting = [entry for entry in entries if waits(entry)] if working else []
    ranks = sorted(entry["rank"] for entry in late)
    hosts = hosts_of(ranks, host_of)
    message = f"no progress for {duration(round(seconds))}"
    step = "If this is normal for the job, raise hang.warn_after and hang.kill_after; `orch stacks` shows more."
    if late:
        story, fix = _story(late[0], exited)
        step = fix or step
        message += f": {name_ranks(ranks)} on {fold_hosts(hosts)} {'is' if len(ranks) == 1 else 'are'} {story}"
    if waiting:
        where = stacks.user_line(stacks.main_frames(waiting[0]))
        what = _WAITS.get(waiting[0].get("doing", ""), "a collective")
        verb = "waits" if len(waiting) == 1 else "wait"
        message += f", while {name_ranks(entry['rank'] for entry in waiting)} {verb} in {what} at {where}"
    detail = stacks.format_groups(stacks.group(entries, host_of)[:8])
    return Cause("stall", HUNG, message, ranks, hosts, detail, step, certain=False)


def _story(entry: Entry, exited: int) -> tuple[str, str]:
    frames = stacks.main_frames(entry)
    where = f" at {stacks.user_line(frames)}" if frames else ""
    if entry["state"] in "Tt":
        return stacks.condition(entry), "Resume it with `orch signal JOB CONT`."
    if entry.get("lock"):
        path, age = entry["lock"]
        story = f"waiting{where} for the extension build lock {path}, which is {duration(round(age))} old"
        return story, f"A killed build leaves a stale lock behind. If nothing is compiling, delete {path}."
    if entry.get("doing") == "exiting":
        threads = [f"{name} at {stacks.user_line(stack)}" for name, stack in entry["threads"][1:4]]
        story = f"stuck at exit{where}" + (f", with the threads {', '.join(threads)} still running" if threads else "")
        return story, "Join its threads, or make them daemons, before the script ends."
    if entry.get("doing") in _WAITS:
        return f"waiting in {_WAITS[entry['doing']]}{where}" + (" after other ranks exited" if exited else ""), ""
    note = stacks.condition(entry)
    return (f"{note}{where}" if note else where.strip() or "running"), ""
