"""The shell code with which a node goes into a container. The node needs only sh and the engine.

It tells how far it has got by printing stages, and ends in `shell.SCRIPT` inside the container. From there on the
link is booted as on any host, so the job's variables travel in frames and never on the engine's command line.
"""

import re
import shlex
from typing import Literal

from orch.model.spec import Container
from orch_agent.observe.redaction import is_secret

from .shell import SCRIPT, quote_path

Stage = Literal["host", "no_engine", "no_daemon", "no_container", "pulling", "no_image", "gone", "inside"]
MARKER = re.compile(rb"\0orch-stage (\w+)\n")
_LABEL, _ENTERED = "orch.tag", "orch-entered"


def _say(stage: Stage) -> str:
    return f"printf '\\000orch-stage {stage}\\n'"


def _quit(stage: Stage) -> str:
    return f"{{ {_say(stage)}; exit 1; }}"


_INSIDE = shlex.quote(f"{_say('inside')}; {SCRIPT}")
# The container's first process. Link, guardian and agent inherit descriptor 9, and ranks do not. So it ends when the
# last of the three has, whatever became of the connection, and the engine then ends and removes all that is left.
_KEEPER = 'exec 8>&1; status=$(sh -c "$0" 9>&1 >&8 8>&-; echo $?); exit $status'
# Runs a command that may take long, and ends it if the connection closes meanwhile.
_WATCHED = (
    'watched() { exec 7<&0; "$@" </dev/null 2>&1 & work=$!; (read -r _ <&7; kill $work) >/dev/null 2>&1 & watch=$!; '
    "wait $work; set -- $?; kill $watch; wait $watch; exec 7<&-; return $1; } 2>/dev/null"
)
_HAS_NVIDIA = "{ [ -e /dev/nvidiactl ] || command -v nvidia-smi >/dev/null; }"


def line(container: Container, tag: int | None, create: bool, folders: list[str], lasting: str | None) -> str:
    """`folders` are mounted if the node has them, and `lasting` is made first. Without a tag it is for an errand."""
    engine = container.engine
    exports, arguments = _arguments(container.args)
    steps = [_say("host"), f"command -v {engine} >/dev/null || {_quit('no_engine')}", *exports, _WATCHED]
    if container.image and tag is None:
        steps += [*_sweep(engine), f"exec sh -c {_INSIDE}"]
    elif container.name:
        steps += _join(container, arguments, missing="no_container" if create else "gone")
    else:
        steps += [f"mkdir -p {quote_path(lasting)}"] if lasting else []
        mounts = [folder for folder in (*folders, lasting) if folder and not _is_mounted(folder, container.args)]
        run = _apptainer if engine == "apptainer" else _run
        steps += run(container, arguments, mounts, tag or 0, create)
    return "; ".join(steps) + "\n"


def _arguments(words: list[str]) -> tuple[list[str], str]:
    """A secret that is given as `-e NAME=value` is exported instead, since anyone can read a command line."""
    exports, quoted = [], []
    for before, word in zip(["", *words], words, strict=False):
        match = re.fullmatch(r"(--env=|-e)?([A-Za-z_]\w*)=(.*)", word)
        if match and (match[1] or before in ("-e", "--env")) and is_secret(match[2], match[3]):
            exports.append(f"export {match[2]}={shlex.quote(match[3])}")
            word = f"{match[1] or ''}{match[2]}"
        quoted.append(quote_path(word))
    return exports, " ".join(quoted)


def _is_given(container: Container, pattern: str) -> bool:
    return any(re.match(pattern, word) for word in container.args)


def _is_mounted(folder: str, words: list[str]) -> bool:
    return any(re.search(rf"(:|target=|dst=|destination=){re.escape(folder)}/?($|[:,])", word) for word in words)


def _join(container: Container, arguments: str, missing: Stage) -> list[str]:
    engine, name = container.engine, shlex.quote(container.name or "")
    if engine == "apptainer":
        return [
            f"up=$(apptainer instance list) || {_quit('no_daemon')}",
            f"printf '%s\\n' \"$up\" | cut -d ' ' -f 1 | grep -qxF -- {name} || {_quit(missing)}",
            f"exec apptainer --quiet exec --pwd / {arguments} instance://{name} sh -c {_INSIDE}",
        ]
    return [
        f"state=$({engine} container inspect --format '{{{{.State.Running}}}}' {name} 2>/dev/null) || "
        f"{engine} ps -q >/dev/null || {_quit('no_daemon')}",
        f'[ "$state" = true ] || {_quit(missing)}',
        f"exec {engine} exec -i {arguments} {name} sh -c {_INSIDE}",
    ]


def _run(container: Container, arguments: str, mounts: list[str], tag: int, create: bool) -> list[str]:
    engine, image = container.engine, shlex.quote(container.image or "")
    steps = [
        f"up=$({engine} ps -q --filter label={_LABEL}={tag:x}) || {_quit('no_daemon')}",
        f'[ -z "$up" ] || exec {engine} exec -i $up sh -c {_INSIDE}',
    ]
    if not create:
        return [*steps, _quit("gone")]
    # Where the engine itself runs as the user, its root is that user.
    rootless = "true" if engine == "podman" else "docker info --format '{{.SecurityOptions}}' | grep -q rootless"
    gpus = "--gpus all" if engine == "docker" else "--device nvidia.com/gpu=all"
    as_root = 'set -- "$@" --user 0:0; ORCH_RANKS_HOME=/root'
    as_user = 'set -- "$@" --user "$(id -u):$(id -g)" -e USER -e LOGNAME; '
    as_user += 'for group in $(id -G); do set -- "$@" --group-add $group; done'
    defaults = {
        r"--net": 'set -- "$@" --network host',
        r"--uts|--hostname|-h$": 'set -- "$@" --uts host',
        r"--ipc|--shm-size": 'set -- "$@" --ipc host',
        r"--gpus|.*nvidia\.com/gpu": f'! {_HAS_NVIDIA} || set -- "$@" {gpus}',
        r".*/dev/kfd": '[ ! -e /dev/kfd ] || set -- "$@" --device /dev/kfd --device /dev/dri',
        r".*/dev/infiniband": '[ ! -d /dev/infiniband ] || set -- "$@" --device /dev/infiniband --cap-add IPC_LOCK',
        r"--user|-u": f'if [ "$(id -u)" = 0 ] || {rootless}; then {as_root}; else {as_user}; fi',
    }
    limits = '""' if _is_given(container, r".*memlock=") else '-1:-1 $own:$own ""'
    command = (
        f"{engine} run -i --rm --sig-proxy=false --log-driver none --name orch-{tag:x} --label {_LABEL}={tag:x} "
        "--security-opt label=disable --workdir / -e HOME -e ORCH_RANKS_HOME -e ORCH_DATA -e ORCH_CACHE "
        f'-e CUDA_VISIBLE_DEVICES ${{memlock:+--ulimit memlock=$memlock}} "$@" {arguments} '
        f"--entrypoint sh {image} -c {shlex.quote(f'echo {_ENTERED} >&2; {_KEEPER}')} {_INSIDE}"
    )
    return [
        *steps,
        f"{engine} image inspect {image} >/dev/null 2>&1 || {{ {_say('pulling')}; watched {engine} pull {image}; }} || "
        + _quit("no_image"),
        'export ORCH_DATA="${XDG_DATA_HOME:-$HOME/.local/share}/orch"',
        'export ORCH_CACHE="${XDG_CACHE_HOME:-$HOME/.cache}/orch"',
        'export ORCH_RANKS_HOME="$ORCH_DATA/home"',
        'mkdir -p "$ORCH_RANKS_HOME" "$ORCH_CACHE"',
        'set -- -v "$ORCH_DATA:$ORCH_DATA" -v "$ORCH_CACHE:$ORCH_CACHE"',
        *_mounts("-v", mounts),
        *(step for pattern, step in defaults.items() if not _is_given(container, pattern)),
        "exec 6>&1",
        # An engine that may not set the limit refuses to start, and does not always say why. So lower ones follow.
        "own=$(($(ulimit -H -l | sed s/unlimited/64/) * 1024))",
        f"for memlock in {limits}; do said=$({command} 2>&1 >&6 6>&-); status=$?; "
        f"case $said in *{_ENTERED}*) break;; esac; {engine} rm orch-{tag:x} >/dev/null 2>&1; done",
        f"printf '%s\\n' \"${{said#*{_ENTERED}}}\" >&2",
        "exit $status",
    ]


def _apptainer(container: Container, arguments: str, mounts: list[str], tag: int, create: bool) -> list[str]:
    """It shares the host's processes, network, user and limits, so any link finds the agent as it would there."""
    image = quote_path(container.image or "")
    pull = f"{_say('pulling')}; watched apptainer exec {image} true" if ":" in image else f"ls -d {image} 2>&1"
    return [
        *([f"{{ {pull}; }} || {_quit('no_image')}"] if create else []),
        "set --",
        *_mounts("--bind", mounts),
        f'! {_HAS_NVIDIA} || set -- "$@" --nv',
        '[ ! -e /dev/kfd ] || set -- "$@" --rocm',
        f'exec apptainer --quiet exec --pwd / "$@" {arguments} {image} sh -c {shlex.quote(_KEEPER)} {_INSIDE}',
    ]


def _mounts(flag: str, folders: list[str]) -> list[str]:
    """An engine would make a missing folder, as root. It may also be one that only the image has."""
    return [f'[ ! -d {path} ] || set -- "$@" {flag} {path}:{path}' for path in map(quote_path, folders) if path != "/"]


def _sweep(engine: str) -> list[str]:
    """Containers of orch's that have ended stay behind if their engine died before it could remove them."""
    ended = f"{engine} ps -aq --filter label={_LABEL} --filter status=exited"
    return [] if engine == "apptainer" else [f"for id in $({ended}); do {engine} rm $id; done >/dev/null 2>&1"]
