"""The first phase of a launch: all that can fail before any rank starts. Runs in a worker thread."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from ..contain.children import Children
from ..protocol.messages import LaunchError, Prepare, Stage
from . import environment


class Ready(NamedTuple):
    workdir: str
    python: str
    argv: list[str]
    env: dict[str, str]


def prepare(order: Prepare, workdir: str, children: Children, enter: Callable[[Stage, str], None]) -> Ready:
    workdir = os.path.expanduser(workdir)
    enter("folder", workdir)
    if not os.path.isdir(workdir) or not os.access(workdir, os.X_OK):
        raise LaunchError(
            "folder", f"the folder {workdir} is missing or closed; create it, set workdir, or use sync: true"
        )
    enter("setup", "")
    env = environment.build(order.steps, workdir, children)
    env["PWD"] = workdir
    environment.choose_devices(env, order.slots, order.devices)
    enter("program", order.python if order.needs_python else order.argv[0])
    python = which(order.python, env, workdir)
    argv = list(order.argv)
    if order.needs_python and not python:
        raise LaunchError("interpreter", f"the interpreter {order.python} is missing; install it, or set python")
    if order.script and not os.path.exists(os.path.join(workdir, os.path.expanduser(order.script))):
        path = os.path.join(workdir, os.path.expanduser(order.script))
        fix = _nearest(order.script, path) or "copy it there, or use sync: true"
        raise LaunchError("script", f"the script {path} is missing; {fix}")
    if order.needs_python:
        argv = [python, *(os.path.expanduser(word) if word == order.script else word for word in argv)]
    elif not which(argv[0], env, workdir):
        fix = _nearest(argv[0], os.path.join(workdir, argv[0])) or "check its path and mode"
        raise LaunchError("script", f"the command {argv[0]} is missing or not executable; {fix}")
    return Ready(workdir, python, argv, env)


def _nearest(typed: str, path: str) -> str:
    """A question about the file that may have been meant. One name of the path may be wrong."""
    from difflib import get_close_matches

    missing, rest = os.path.normpath(path), ""
    while not os.path.isdir(folder := os.path.dirname(missing)):
        missing, rest = folder, f"/{os.path.basename(missing)}{rest}"
    name = os.path.basename(missing)
    others = os.listdir(folder)[:10_000] if os.access(folder, os.R_OK) else []
    for other in get_close_matches(name, others, 10):
        if other != name and os.path.isfile(f"{folder}/{other}{rest}"):
            return f"did you mean {typed.removesuffix(name + rest)}{other}{rest}?"
    return ""


def which(program: str, env: dict[str, str], workdir: str) -> str:
    program = os.path.expanduser(program)
    for folder in [""] if "/" in program else env.get("PATH", os.defpath).split(":"):
        path = os.path.join(workdir, folder, program)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    return ""
