"""Ranks' stacks: grouped when equal, and put into words."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from orch.model.report import StackGroup
from orch.model.scene import Scene
from orch.model.text import fold_hosts, name_ranks, printable
from orch_agent.protocol.evidence import Frame, Stack

from . import advice

_STATES = {"T": "stopped by a signal", "t": "stopped by a debugger", "D": "stuck in the kernel (state D)"}


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost place in the user's own code, or failing that anywhere."""
    return next((frame for frame in reversed(frames) if frame["own"]), frames[-1] if frames else None)


def user_line(frames: Sequence[Frame]) -> str:
    chosen = user_frame(frames)
    return f"{posixpath.basename(chosen['file'])}:{chosen['line']}" if chosen else "an unknown line"


def format_frames(frames: Sequence[Frame]) -> str:
    """The user's frames, the library calls that they make or know by name, and the innermost few."""
    lines: list[str] = []
    for position, frame in enumerate(frames):
        called = position and frames[position - 1]["own"]
        if frame["own"] or called or advice.api_of(frame) or position >= len(frames) - 3:
            lines.append(f'  File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}')
        elif lines[-1:] != ["  ..."]:
            lines.append("  ...")
    return "\n".join(lines)


def main_frames(entry: Stack | None) -> list[Frame]:
    if entry is None or entry["threads"]:
        return entry["threads"][0]["frames"] if entry else []
    # faulthandler lists the main thread last and the innermost frame first.
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', re.split(r"(?m)^.*[Tt]hread 0x", entry["dump"])[-1])
    library = re.compile(r"/lib/python|-packages/|^<frozen")
    return [
        {
            "file": path,
            "line": int(line),
            "function": name,
            "own": not library.search(path),
            "loop": [],
            "guarded": False,
        }
        for path, line, name in found[::-1]
    ]


def condition(entry: Stack) -> str:
    """Why a rank's stack may be missing or beside the point."""
    if entry["state"] in _STATES:
        return _STATES[entry["state"]]
    if not entry["seen"]:
        return "not monitored"
    return "" if entry["threads"] else "holding the GIL in native code"


def alike(entries: Iterable[Stack]) -> list[list[Stack]]:
    """The smallest group first, since the odd one out is what people look for."""
    groups: dict[object, list[Stack]] = {}
    for entry in sorted(entries, key=lambda entry: entry["rank"]):
        places = tuple((frame["file"], frame["line"]) for frame in main_frames(entry))
        groups.setdefault((condition(entry), places), []).append(entry)
    return sorted(groups.values(), key=len)


def group(entries: Iterable[Stack], scene: Scene) -> list[StackGroup]:
    groups: list[StackGroup] = []
    for same in alike(entries):
        first, ranks = same[0], [entry["rank"] for entry in same]
        frames = main_frames(first)
        others = [f"thread {thread['name']}:\n{format_frames(thread['frames'])}" for thread in first["threads"][1:]]
        others += [f"{worker['name']}:\n{format_frames(worker['frames'])}" for worker in first["workers"][:2]]
        groups.append(
            {
                "ranks": ranks,
                "hosts": scene.hosts(ranks),
                "where": printable(user_line(frames)) if frames else "",
                "note": condition(first),
                "stack": printable("\n".join([format_frames(frames), *others]).rstrip()),
            }
        )
    return groups


def format_groups(groups: Sequence[StackGroup]) -> str:
    blocks = []
    for found in groups:
        title = f"{name_ranks(found['ranks'])} on {fold_hosts(found['hosts'])}"
        title += (f" at {found['where']}" if found["where"] else "") + (f" ({found['note']})" if found["note"] else "")
        blocks.append(f"{title}\n{found['stack']}".rstrip())
    return "\n\n".join(blocks)
