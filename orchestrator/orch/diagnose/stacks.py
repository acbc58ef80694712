"""Ranks' stacks: grouped when equal, and put into words."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from orch.model.cause import hosts_of
from orch.model.text import fold_hosts, name_ranks, printable

Frame = Sequence[Any]  # file, line, function, is the user's own code

_STATES = {"T": "stopped by a signal", "t": "stopped by a debugger", "D": "stuck in the kernel (state D)"}


def user_line(frames: Sequence[Frame]) -> str:
    """The innermost place in the user's own code, or failing that anywhere."""
    chosen = next((frame for frame in reversed(frames) if frame[3]), frames[-1] if frames else None)
    return f"{posixpath.basename(chosen[0])}:{chosen[1]}" if chosen else "an unknown line"


def format_frames(frames: Sequence[Frame]) -> str:
    """All of the user's frames, and the innermost few of the libraries'."""
    lines: list[str] = []
    for position, (path, line, function, own) in enumerate(frames):
        if own or position >= len(frames) - 3:
            lines.append(f'  File "{path}", line {line}, in {function}')
        elif lines[-1:] != ["  ..."]:
            lines.append("  ...")
    return "\n".join(lines)


def main_frames(entry: Mapping[str, Any]) -> list[Frame]:
    if entry.get("threads"):
        return list(entry["threads"][0][1])
    # faulthandler lists the main thread last and the innermost frame first.
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', re.split(r"(?m)^.*[Tt]hread 0x", entry.get("dump", ""))[-1])
    return [
        [path, int(line), name, not re.search(r"/lib/python|-packages/|^<frozen", path)]
        for path, line, name in found[::-1]
    ]


def condition(entry: Mapping[str, Any]) -> str:
    """Why a rank's stack may be missing or beside the point."""
    if entry["state"] in _STATES:
        return _STATES[entry["state"]]
    if not entry["seen"]:
        return "not monitored"
    return "" if entry.get("threads") else "holding the GIL in native code"


def group(entries: Sequence[Mapping[str, Any]], host_of: Mapping[int, str]) -> list[dict[str, Any]]:
    """The smallest group first, since the odd one out is what people look for."""
    members: dict[tuple[str, str], list[Mapping[str, Any]]] = {}
    for entry in sorted(entries, key=lambda entry: entry["rank"]):
        members.setdefault((condition(entry), repr(main_frames(entry))), []).append(entry)
    groups = []
    for (note, _), alike in sorted(members.items(), key=lambda item: len(item[1])):
        frames = main_frames(alike[0])
        others = [f"thread {name}:\n{format_frames(stack)}" for name, stack in alike[0].get("threads", [])[1:]]
        ranks = [entry["rank"] for entry in alike]
        groups.append(
            {
                "ranks": ranks,
                "hosts": hosts_of(ranks, host_of),
                "where": printable(user_line(frames)) if frames else "",
                "note": note,
                "stack": printable("\n".join([format_frames(frames), *others]).rstrip()),
            }
        )
    return groups


def format_groups(groups: Sequence[Mapping[str, Any]]) -> str:
    blocks = []
    for found in groups:
        title = f"{name_ranks(found['ranks'])} on {fold_hosts(found['hosts'])}"
        title += (f" at {found['where']}" if found["where"] else "") + (f" ({found['note']})" if found["note"] else "")
        blocks.append(f"{title}\n{found['stack']}".rstrip())
    return "\n\n".join(blocks)
