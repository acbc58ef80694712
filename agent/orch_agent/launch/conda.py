"""Making `conda activate` work in `setup`.

It is a shell function that `conda init` puts in the start-up file of interactive shells, and a login without a terminal
does not get that far.
"""

from __future__ import annotations

import os
import re
import shlex
from contextlib import suppress
from tempfile import TemporaryFile

from ..contain.children import Children
from .programs import which

_USUAL = ("~/miniforge3", "~/miniconda3", "~/anaconda3", "~/mambaforge", "/opt/conda")
_SETTINGS = re.compile(r"CONDA_EXE|CONDA_ENVS_(PATH|DIRS)|CONDARC|MAMBA_EXE|MAMBA_ROOT_PREFIX|PATH")
_SHELL_LIMIT = 30.0


def functions(script: str, env: dict[str, str], workdir: str, children: Children) -> str:
    """Bash that defines the commands. Each loads the real one when it is first used."""
    named = re.search(r"\b(conda|mamba|micromamba)\s", script + _sourced(script, workdir))
    if not named:
        return ""
    known = "CONDA_EXE" in env or "MAMBA_EXE" in env
    settings = env if known else {**env, **_ask_shell(env, children)}
    exports = "".join(
        f"export {name}={shlex.quote(value)}; "
        for name, value in settings.items()
        if name != "PATH" and _SETTINGS.fullmatch(name)
    )
    hooks: dict[str, str] = {}
    program = settings.get("CONDA_EXE") or which("conda", settings, "/")
    roots = (
        [os.path.dirname(os.path.dirname(os.path.realpath(program)))] if program else map(os.path.expanduser, _USUAL)
    )
    for path in (f"{root}/etc/profile.d/conda.sh" for root in roots):
        if os.path.isfile(path):
            hooks.setdefault("conda", f". {shlex.quote(path)}")
    for name in ("mamba", "micromamba"):
        given = settings.get("MAMBA_EXE", "")
        if program := given if os.path.basename(given) == name else which(name, settings, "/"):
            hooks[name] = f'eval "$({shlex.quote(program)} shell hook --shell bash)"'
    return "".join(f'{name}() {{ unset -f {name}; {exports}{hook}; {name} "$@"; }}; ' for name, hook in hooks.items())


def _sourced(script: str, workdir: str) -> str:
    """The text of the files that the script plainly sources."""
    texts = []
    for name in re.findall(r"(?:^|[\s;&])(?:source|\.)\s+([^\s;&|]+)", script):
        path = os.path.join(workdir, os.path.expandvars(os.path.expanduser(name.strip("'\""))))
        if os.path.isfile(path):
            with suppress(OSError), open(path, errors="replace") as file:
                texts.append(file.read(1 << 20))
    return "\n".join(["", *texts])


def _ask_shell(env: dict[str, str], children: Children) -> dict[str, str]:
    argv = [env.get("SHELL") or "bash", "-i", "-c", "printf '\\0'; env -0"]
    with TemporaryFile() as output, open(os.devnull, "wb") as nowhere:
        with suppress(OSError):
            children.run(argv, env, _SHELL_LIMIT, stdout=output, stderr=nowhere)
        output.seek(0)
        entries = (entry.partition("=") for entry in os.fsdecode(output.read()).split("\0"))
        return {name: value for name, _, value in entries if _SETTINGS.fullmatch(name)}
