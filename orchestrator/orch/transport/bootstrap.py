"""Turning a shell on a node into a link: find a Python there, and send it the agent."""

import importlib.util
import marshal
import os
import re
import shlex
import sys
import zlib
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path

import orch_agent
from orch.model.timeouts import BOOT_WAIT

from .channel import Channel
from .errors import DialError
from .shell import quote_path

# It runs on whatever python3 comes first, which may be too old, so it uses nothing recent.
_FIRST_STAGE = rf"""
import _signal, fcntl, gc, marshal, sys, time
gc.set_threshold(20000)  # or the imports would spend their time collecting nothing
_signal.alarm({BOOT_WAIT})  # until the link has its first frame; behind a cut cable that may never come
# SIGCONT for us when stdin has data or closes, so that a link which was stopped cannot outlast its connection.
fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
fcntl.fcntl(0, fcntl.F_SETSIG, _signal.SIGCONT)
fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
if sys.version_info < (3, 9):
    loader = open("/proc/self/cmdline").read().split("\0")[6]
    for index, python in enumerate(sys.argv[2:], 3):
        try:
            os.execvp(python, [python, "-I", "-S", "-X", "utf8", "-c", loader, "orch-link"] + sys.argv[index:])
        except OSError:
            pass
    sys.exit("Python 3.9 or later is needed; install one, or set python in the job file")
del os.environ["ORCH_BOOT"]
def read(size):
    data, spoke = bytearray(), time.monotonic()
    while len(data) < size:
        data += os.read(0, size - len(data)) or os._exit(1)
        if time.monotonic() - spoke > 0.2:  # an empty frame, so that a slow link is not taken for a silent one
            spoke = time.monotonic()
            _signal.alarm({BOOT_WAIT})
            os.write(1, bytes(8))
    return data
magic = getattr(sys.modules.get("_frozen_importlib_external"), "MAGIC_NUMBER", b"?")
try:
    from zlib import decompress as unpack
except ImportError:
    unpack = bytes
os.write(1, b"\0orch-link " + magic.hex().encode() + b" zlib" * (unpack is not bytes) + b"\n")
import contextlib, json, signal, socket, typing  # the link needs these, and the agent is still on its way
boot, modules, files = marshal.loads(unpack(read(int.from_bytes(read(4), "big"))))
exec(marshal.loads(boot) if isinstance(boot, bytes) else boot)
main(modules, files)
"""
_LOADER = 'import os;exec(os.environ["ORCH_BOOT"])'
# A Python that is stopped while it starts has set no timer yet, so a subshell resumes it until the link dismisses that.
# `exe` tells when Python has died: `kill` alone would succeed for as long as nobody reaps it.
_RESUMER = (
    "(trap 'kill -s KILL $!; wait; exit' TERM; "
    "while sleep 1 & wait $!; do [ -e /proc/$$/exe ] && kill -s CONT $$ || exit; done) "
    "</dev/null >/dev/null 2>&1 & export ORCH_RESUMER=$!"
)
_MARKER = re.compile(rb"\0orch-link ([0-9a-f]+)( zlib)?\n")
_MOST_NOISE = 1 << 20


class BootError(DialError):
    """The stream ended before a link spoke."""

    def __init__(self, status: int | None, said: list[str]) -> None:
        super().__init__(" ".join(said[-3:]) or f"the login ended with status {status} before the agent could start")
        self.status = status
        self.said = said


def _first_line(pythons: list[str]) -> bytes:
    program = f"exec({_FIRST_STAGE!r})"  # on one line
    names = " ".join(quote_path(python) for python in dict.fromkeys(pythons) if python and "\n" not in python)
    return os.fsencode(
        f"export ORCH_BOOT={shlex.quote(program)}; set -- {names}; for python; do shift; "
        f'command -v "$python" >/dev/null || continue; {_RESUMER}; '
        f'exec "$python" -I -S -X utf8 -c {shlex.quote(_LOADER)} orch-link "$@"; '
        "done; echo 'no Python was found; install python3, or set python in the job file' >&2; exit 127\n"
    )


def _bytecode(path: Path) -> bytes:
    return marshal.dumps(SourceFileLoader(path.stem, str(path)).get_code(path.stem))


def _probe_files(folder: Path) -> dict[str, bytes]:
    """As the probe's sitecustomize.py expects them. The ranks' Python need not be the agent's, or ours."""
    start, magic = folder / "sitecustomize.py", importlib.util.MAGIC_NUMBER
    paths = {
        f"_orch_probe.{path.stem}".removesuffix(".__init__"): path for path in folder.glob("*.py") if path != start
    }
    unchecked = magic + (1).to_bytes(4, "little") + bytes(8)  # PEP 552; other versions pass it over
    return {
        start.name: start.read_bytes(),
        f"__pycache__/{start.stem}.{sys.implementation.cache_tag}.pyc": unchecked + _bytecode(start),
        "source": marshal.dumps({name: path.read_bytes() for name, path in paths.items()}, 2),
        f"code-{magic.hex()}": marshal.dumps({name: _bytecode(path) for name, path in paths.items()}),
    }


@cache
def _bundle(compiled: bool, compressed: bool) -> bytes:
    """Bytecode if the node's Python can run ours, which spares each node the compiling."""
    root = Path(orch_agent.__file__).parent
    modules: dict[str, bytes | str] = {}
    for path in root.rglob("*.py"):
        if path.parent.name != "probe":
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
            modules[name] = _bytecode(path) if compiled else path.read_text("utf-8")
    data = marshal.dumps((modules.pop("orch_agent.boot"), modules, _probe_files(root / "probe")), 2)
    data = zlib.compress(data, 1) if compressed else data  # a new connection needs a round trip for each doubling
    return len(data).to_bytes(4) + data


async def boot(channel: Channel, *pythons: str) -> Channel:
    """The first of `pythons` that exists and is recent enough runs the agent. The channel is closed on failure."""
    try:
        channel.write(_first_line([os.environ.get("ORCH_AGENT_PYTHON", ""), *pythons]))
        noise = b""
        while not (marker := _MARKER.search(noise)):
            data = await channel.read()
            if not data:
                raise BootError(channel.status, channel.take_stderr())
            noise = noise[-_MOST_NOISE:] + data
        channel.unread(noise[marker.end() :])
        channel.take_stderr()
        channel.write(_bundle(marker[1].decode() == importlib.util.MAGIC_NUMBER.hex(), bool(marker[2])))
    except BaseException:
        channel.close()
        raise
    return channel
