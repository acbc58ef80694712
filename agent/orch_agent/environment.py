"""The environment that a node's ranks share, built on the node."""

from __future__ import annotations

import os
from typing import Any

from .children import Children
from .messages import LaunchError

DEVICES = "CUDA_VISIBLE_DEVICES"

_SECRET_WORDS = {"TOKEN", "KEY", "APIKEY", "SECRET", "PASSWORD", "PASS", "CREDENTIALS", "AUTH", "PROXY"}

# The script comes on a descriptor, since it may hold secrets and argv is public.
_SETUP = 'eval "$(cat <&{script})" || exit; command -p env -0 >&{result}'


def build(steps: list[Any], workdir: str, children: Children) -> dict[str, str]:
    """Apply, in order, ["replace" | "set" | "default", {name: value}], ["expand", name, parts], ["path", folder]
    and ["setup", script] to the login's environment."""
    env = dict(os.environ)
    for kind, *arguments in steps:
        if kind == "replace":
            env = dict(arguments[0])
        elif kind == "set":
            env.update(arguments[0])
        elif kind == "default":
            env = {**arguments[0], **env}
        elif kind == "expand":
            env[arguments[0]] = expand(arguments[1], env)
        elif kind == "path":
            folder, path = os.path.expanduser(arguments[0]), env.get("PATH", os.defpath)
            env["PATH"] = path if folder in path.split(":") else f"{folder}:{path}"
        else:
            env = _run_setup(arguments[0], env, workdir, children)
    return env


def expand(parts: list[Any], env: dict[str, str]) -> str:
    """Each part is literal text, or [name, text to use if it is unset or empty]."""
    return "".join(part if isinstance(part, str) else env.get(part[0]) or part[1] for part in parts)


def redact(text: str, env: dict[str, str]) -> str:
    """Verdicts quote a program's words, and go on to the API and to webhooks. Paths and the like must stay whole."""
    for name, value in env.items():
        if len(value) >= 6 and not value.startswith("/") and _SECRET_WORDS.intersection(name.upper().split("_")):
            text = text.replace(value, f"[${name}]")
    return text


def _run_setup(script: str, env: dict[str, str], workdir: str, children: Children) -> dict[str, str]:
    from tempfile import TemporaryFile  # slow to import, and most jobs have no setup

    # Files, not pipes: a daemon that the script starts would hold a pipe open.
    with TemporaryFile() as source, TemporaryFile() as result, TemporaryFile() as output:
        source.write(os.fsencode(script))
        source.seek(0)
        status = children.run(
            ["bash", "--norc", "-c", _SETUP.format(script=source.fileno(), result=result.fileno()), "setup"],
            env,
            cwd=workdir,
            stdout=output,
            stderr=output,
            pass_fds=(source.fileno(), result.fileno()),
        )
        result.seek(0)
        entries = os.fsdecode(result.read()).split("\0")[:-1]
        if status or not entries:
            output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
            said = redact(output.read().decode(errors="replace").strip(), env)
            ending = f"failed with status {status}" if status else "called exit or exec, so it left no environment"
            raise LaunchError("setup", f"setup {ending}; run it there with bash to see why\n{said}".strip())
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def choose_devices(env: dict[str, str], slots: list[int], mode: str) -> None:
    if mode == "keep":
        return
    if mode == "set" or DEVICES not in env:
        env[DEVICES] = ",".join(map(str, slots))
    elif env[DEVICES] not in ("", "-1", "NoDevFiles"):  # these hide all devices on purpose
        allowed = [device.strip() for device in env[DEVICES].split(",")]
        if max(slots) >= len(allowed):
            raise LaunchError(
                "devices",
                f"slot {max(slots)} is asked for, but {DEVICES} there allows only {len(allowed)}; lower slots=",
            )
        env[DEVICES] = ",".join(allowed[slot] for slot in slots)
