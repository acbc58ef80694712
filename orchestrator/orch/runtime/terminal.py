"""The launcher's stdout and stderr. A reader that is slow, blocked or gone never holds up the job."""

import os
import select
import time
from collections.abc import Callable
from contextlib import suppress

from orch.concurrency.spool import Spool
from orch.model.prefix import MOST_HELD, Prefixer, label
from orch.model.text import printable, size
from orch_agent.protocol.messages import STDERR, STDOUT

_COMFORTABLE = 4 << 20  # above this, nodes are slowed to the pace of a reader that is reading
_MOST = 128 << 20  # above this, output is left to the stored logs
_WRITE = 64 << 10


class _Screen:
    def __init__(self, share: int) -> None:
        self.spool = Spool()
        self.prefixer = Prefixer(share)
        self.skipped = 0
        self.status_shown = False


class Terminal:
    def __init__(self) -> None:
        self.on_broken_pipe: Callable[[], object] = lambda: None  # called from another thread
        self.hurry = False  # the job is stopping, so nothing waits for the reader any more
        self.interactive = os.isatty(STDERR) and os.environ.get("TERM") != "dumb"
        self._colour = self.interactive and not os.environ.get("NO_COLOR")
        self._screens = {stream: _Screen(MOST_HELD // 2) for stream in (STDOUT, STDERR)}
        with suppress(OSError):
            if os.path.sameopenfile(STDOUT, STDERR):  # two writers would tear each other's lines
                self._screens = dict.fromkeys(self._screens, _Screen(MOST_HELD))

    def show(self, rank: int, host: str, stream: int, data: bytes) -> None:
        screen = self._screens[stream]
        if screen.spool.backlog > _MOST:
            screen.skipped += len(data)
            return
        self._mention_skipped(screen)
        prefix = label(rank, host)
        screen.spool.put(
            lambda: self._write(stream, screen.prefixer.feed((rank, stream), prefix, data)), len(data) + 200
        )

    def say(self, text: str, colour: int = 0) -> None:
        screen, text = self._screens[STDERR], printable(text)
        data = (f"\x1b[{colour}m{text}\x1b[0m\n" if colour and self._colour else f"{text}\n").encode()
        screen.spool.put(lambda: self._write(STDERR, screen.prefixer.interrupt() + data))

    def status(self, text: str) -> None:
        """A line that the next output replaces."""
        screen = self._screens[STDERR]

        def draw() -> None:
            self._write(STDERR, printable(text).encode())
            screen.status_shown = True

        screen.spool.put(draw)

    @property
    def is_slow(self) -> bool:
        spools = (screen.spool for screen in self._screens.values())
        return not self.hurry and any(spool.backlog > _COMFORTABLE and not spool.stalled() for spool in spools)

    def wait_for_room(self) -> None:
        """From the log thread, before it lets a node send more."""
        while self.is_slow:
            time.sleep(0.002)

    async def drain(self, limit: float, patience: float = 2.0) -> bool:
        """True if all rank output was shown."""
        deadline = time.monotonic() + limit
        shown = [
            await screen.spool.drain(max(deadline - time.monotonic(), 0.2), patience)
            for screen in self._screens.values()
        ]
        return all(shown) and not any(screen.skipped for screen in self._screens.values())

    def _mention_skipped(self, screen: _Screen) -> None:
        if screen.skipped:
            skipped, screen.skipped = screen.skipped, 0
            self.say(f"orch: {size(skipped)} of output was skipped because nothing read it; `orch logs` has it")

    def _write(self, fd: int, data: bytes) -> None:
        screen = self._screens[fd]
        if screen.status_shown:
            data, screen.status_shown = b"\r\x1b[K" + data, False
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(fd, view[:_WRITE]) :]
                screen.spool.progress()
            except BlockingIOError:
                select.select([], [fd], [])
            except OSError as error:
                if isinstance(error, BrokenPipeError):
                    self.on_broken_pipe()
                return
