"""The first phase of a launch: all that can fail before any rank starts. Runs in a worker thread."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from ..contain.children import Children
from ..protocol.messages import LaunchError, Prepare, Stage
from . import environment
from .programs import nearest, which


class Ready(NamedTuple):
    workdir: str
    python: str
    argv: list[str]
    env: dict[str, str]
    devices: tuple[str, ...] = ()  # the job's GPUs, by index or UUID


def prepare(order: Prepare, workdir: str, children: Children, enter: Callable[[Stage, str], None]) -> Ready:
    workdir = os.path.expanduser(workdir)
    enter("folder", workdir)
    if not os.path.isdir(workdir) or not os.access(workdir, os.X_OK):
        raise LaunchError(
            "folder", f"the folder {workdir} is missing or closed; create it, set workdir, or use sync: true"
        )
    enter("setup", "")
    env, activated = environment.build(order.steps, workdir, children)
    wanted = order.python
    if order.setup_decides and activated:
        # conda takes the place of the environment that it leaves, which may be behind the submitter's folder.
        wanted, env["PATH"] = activated, ":".join(dict.fromkeys([os.path.dirname(activated), *os.get_exec_path(env)]))
    wanted = wanted or ("python" if which("python", env, workdir) else "python3")
    env["PWD"] = workdir
    environment.choose_devices(env, order.slots, order.devices)
    enter("program", wanted if order.needs_python else order.argv[0])
    python = which(wanted, env, workdir)
    argv = list(order.argv)
    if order.needs_python and not python:
        raise LaunchError("interpreter", f"the interpreter {wanted} is missing; install it, or set python")
    if order.script and not os.path.exists(os.path.join(workdir, os.path.expanduser(order.script))):
        path = os.path.join(workdir, os.path.expanduser(order.script))
        fix = nearest(order.script, path) or "copy it there, or use sync: true"
        raise LaunchError("script", f"the script {path} is missing; {fix}")
    if order.needs_python:
        argv = [python, *(os.path.expanduser(word) if word == order.script else word for word in argv)]
    elif not which(argv[0], env, workdir):
        fix = nearest(argv[0], os.path.join(workdir, argv[0])) or "check its path and mode"
        raise LaunchError("script", f"the command {argv[0]} is missing or not executable; {fix}")
    listed = env.get(environment.DEVICES)
    devices = [str(slot) for slot in order.slots] if listed is None else listed.split(",")[: len(order.slots)]
    return Ready(workdir, python, argv, env, tuple(device.strip() for device in devices))
