"""Running `ssh -G`, which prints the settings for a host.

This imports little, so that the first queries can run on other cores while the launcher imports the rest of itself.
"""

import os
import signal
import subprocess
from contextlib import suppress

from orch.model.launch import Launch

from . import sshflags
from .errors import DialError

Words = tuple[str, ...]

DEFAULTS: Words = ("-F", os.devnull, "host")
_AHEAD = 16


class Queries:
    """Its methods block, apart from `abandon` and `close`."""

    def __init__(self) -> None:
        self._running: dict[Words, subprocess.Popen[bytes]] = {}

    def start_for(self, launch: Launch) -> None:
        hosts = [host for host in launch.active[:_AHEAD] if launch.route == "login" and not host.local]
        with suppress(DialError):  # the login meets the same error, and reports it for its host
            for host in hosts:
                self._start((*sshflags.arguments(host, launch.spec.ssh), "--", host.name))
            if hosts:
                self._start(DEFAULTS)

    def answer(self, words: Words) -> str:
        child = self._running.get(words) or self._start(words)
        try:
            output, errors = child.communicate()
        finally:
            self._running.pop(words, None)
        if child.returncode:
            said = errors.decode(errors="replace").strip().partition("\n")[0]
            raise DialError(f"ssh rejects its settings: {said}; check ssh_config and ssh.options")
        return output.decode(errors="replace")

    def abandon(self, words: Words) -> None:
        """A `Match exec` in ssh_config can hang."""
        child = self._running.pop(words, None)
        if child and child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

    def close(self) -> None:
        for words in list(self._running):
            self.abandon(words)

    def _start(self, words: Words) -> subprocess.Popen[bytes]:
        try:
            child = self._running[words] = subprocess.Popen(
                ["ssh", "-G", "-T", *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise DialError(
                f"ssh could not be run on this machine ({error.strerror}); install openssh-client"
            ) from None
        return child
