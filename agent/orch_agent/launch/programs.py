"""Finding the programs and scripts that a job names."""

from __future__ import annotations

import os

_PREFIXES = ("VIRTUAL_ENV", "CONDA_PREFIX")


def activated(script: str, before: dict[str, str], after: dict[str, str], workdir: str) -> str:
    """The interpreter of the venv or conda environment that a script has activated, if it has."""
    changed = [name for name in _PREFIXES if after.get(name) != before.get(name)]
    # One that was active already shows no change.
    for name in changed or (_PREFIXES if "activate" in script else ()):
        if after.get(name) and (python := which(f"{after[name]}/bin/python", after, workdir)):
            return python
    python = which("python", after, workdir)
    prefix = os.path.dirname(os.path.dirname(python))
    is_environment = any(os.path.exists(f"{prefix}/{sign}") for sign in ("pyvenv.cfg", "conda-meta"))
    return python if python and is_environment and python != which("python", before, workdir) else ""


def nearest(typed: str, path: str) -> str:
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
