"""Turning a shell on a node into a link: find a Python there, and send it the agent."""

import importlib.util
import marshal
import re
import sys
import zlib
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path

import orch_agent

from .channel import Channel
from .errors import DialError
from .firstline import first_line

_MARKER = re.compile(rb"\0orch-link ([0-9a-f]+)( zlib)?\n")
_MOST_NOISE = 1 << 20


class BootError(DialError):
    """The stream ended before a link spoke."""

    def __init__(self, status: int | None, said: list[str]) -> None:
        super().__init__(" ".join(said[-3:]) or f"the login ended with status {status} before the agent could start")
        self.status = status
        self.said = said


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
    # A new connection needs a round trip for each doubling, so the probe follows while the node imports the rest.
    parts = (modules.pop("orch_agent.boot"), modules), _probe_files(root / "probe")
    packed = [zlib.compress(data, 1) if compressed else data for data in (marshal.dumps(part, 2) for part in parts)]
    return b"".join(len(data).to_bytes(4) + data for data in packed)


async def boot(channel: Channel, *pythons: str) -> Channel:
    """The channel is closed on failure."""
    try:
        if not channel.has_first_line:
            channel.write(first_line(*pythons))
        _bundle(True, True)  # the likely one, while the login is under way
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
