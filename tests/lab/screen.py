"""A command on a terminal of its own, read through a terminal emulator."""

import fcntl
import os
import pty
import struct
import termios
import threading
from contextlib import suppress

import pyte

from .cluster import wait_for


class Emulator:
    def __init__(self, columns=100, lines=24):
        self._screen = pyte.HistoryScreen(columns, lines, history=100_000)
        self._stream = pyte.ByteStream(self._screen)
        self._turn = threading.Lock()
        self.raw = b""

    def feed(self, data):
        with self._turn:
            self.raw += data
            self._stream.feed(data)

    @property
    def lines(self):
        """Those that have scrolled away, and then those on the screen."""
        with self._turn:
            past = ["".join(row[x].data for x in range(self._screen.columns)) for row in self._screen.history.top]
            return "\n".join(line.rstrip() for line in (*past, *self._screen.display)).rstrip().split("\n")

    @property
    def text(self):
        return "\n".join(self.lines)


class Screen(Emulator):
    def __init__(self, site, *argv, columns=100, lines=24, env=None, **options):
        super().__init__(columns, lines)
        self._master, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal) | options
        env = {"TERM": "xterm", **(env or {})}
        self.process = site.popen("head", ["setsid", "-w", "-c", "env", "--default-signal", *argv], env, **streams)
        os.close(terminal)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while data := os.read(self._master, 1 << 16):
                self.feed(data)

    def shows(self, text, times=1):
        wait_for(lambda: self.text.count(text) >= times or not self._reader.is_alive(), 120)
        assert self.text.count(text) >= times, f"{text!r} is not in:\n{self.text[-4000:]}"
        return self

    def type(self, keys):
        os.write(self._master, keys.encode())
        return self

    def finish(self, status):
        assert wait_for(lambda: self.process.poll() is not None, 150), f"it hangs:\n{self.text[-4000:]}"
        self._reader.join(30)
        os.close(self._master)
        assert self.process.returncode == status, self.text[-4000:]
        return self
