"""The ssh processes that can run on other cores while the launcher is still importing itself.

First comes `ssh -G`, which only prints the settings for a host. Logins begin as soon as their settings are known. Their
shells run nothing until they get their first line, which a job that turns out to be invalid never sends. This module
imports little, and its methods wait for a moment at most, apart from `answer`.
"""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from orch.model import timeouts
from orch.model.hosts import Host

from . import openssh, sshconfig, sshflags
from .errors import DialError
from .firstline import candidates, first_line

if TYPE_CHECKING:
    from orch.model.launch import Launch
    from orch.model.spec import Ssh

Words = tuple[str, ...]
DEFAULTS: Words = ("-F", os.devnull, "host")
FEW = 12  # up to here, ssh processes on all cores finish before asyncssh has been imported and done its logins
_AHEAD = 16
_EARLY_WAIT = 0.1  # for `ssh -G`, which has the cores meanwhile


class Login:
    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self.child = child
        self.began = time.monotonic()
        self.has_first_line = False

    def give_first_line(self, python: str) -> None:
        """It is shorter than a pipe's buffer, so this never waits."""
        assert self.child.stdin
        with suppress(BrokenPipeError):  # the login has failed, which its channel will report
            self.child.stdin.write(first_line(*candidates(python)))
        self.has_first_line = True


class HeadStart:
    def __init__(self) -> None:
        self._running: dict[Words, subprocess.Popen[bytes]] = {}
        self._answers: dict[Words, str] = {}
        self._logins: dict[Words, Login] = {}

    def query(self, hosts: Sequence[Host], ssh: "Ssh | None" = None) -> None:
        with suppress(DialError):  # the login meets the same error, and reports it for its host
            asked = [_words(host, ssh) for host in hosts[:_AHEAD] if not host.local]
            for words in (DEFAULTS, *asked) if asked else ():
                if words not in self._running and words not in self._answers:
                    self._start(words)

    def log_in_early(self, hosts: Sequence[Host]) -> None:
        """For a job that has yet to be validated, and that leaves the settings of its logins alone."""
        deadline = time.monotonic() + _EARLY_WAIT
        for host in hosts if len(hosts) <= FEW else ():
            for words in (DEFAULTS, _words(host, None)):
                while words in self._running and self._running[words].poll() is None and time.monotonic() < deadline:
                    time.sleep(0.001)
            self._log_in(host, None, timeouts.NODE_TIMEOUT)

    def log_in(self, launch: "Launch") -> None:
        """Early logins that this launch has no use for are ended."""
        ssh, hosts = launch.spec.ssh, launch.active if launch.route == "login" else ()
        self.query(hosts, ssh)
        few = len(launch.hosts) <= FEW and ssh.transport == "auto"
        wanted = {self._log_in(host, ssh, launch.lease): host for host in hosts if few}
        for argv, login in list(self._logins.items()):
            if argv not in wanted:
                _kill(self._logins.pop(argv).child)
            elif not launch.spec.container_of(wanted[argv].name):
                login.give_first_line(launch.python_of(wanted[argv]))

    def _log_in(self, host: Host, ssh: "Ssh | None", lease: float) -> Words:
        """If its settings are plain, and known by now. Returns the command, or nothing."""
        with suppress(DialError, OSError):
            asked = _words(host, ssh), DEFAULTS
            if all(map(self._is_answered, asked)):
                target = sshconfig.resolve(*(sshconfig.parse(self.answer(words)) for words in asked))
                if target.plain:
                    hop = openssh.Hop(sshflags.split_flags(sshflags.arguments(host, ssh)), host.name, target, None)
                    argv = tuple(openssh.command(hop, lease, shared=False, quick_algorithms=True))
                    if argv not in self._logins:
                        self._logins[argv] = Login(spawn(argv, os.environ | openssh.NO_PROMPT))
                    return argv
        return ()

    def take_login(self, argv: Sequence[str]) -> Login | None:
        """The node gives up on one that has waited long, as it may behind a large snapshot."""
        login = self._logins.pop(tuple(argv), None)
        if login and time.monotonic() - login.began > timeouts.BOOT_WAIT / 2:
            _kill(login.child)
            return None
        return login

    def answer(self, words: Words) -> str:
        if words in self._answers:
            return self._answers[words]
        child = self._running.get(words) or self._start(words)
        try:
            output, errors = child.communicate()
        finally:
            self._running.pop(words, None)
        if child.returncode:
            said = errors.decode(errors="replace").strip().partition("\n")[0]
            raise DialError(f"ssh rejects its settings: {said}; check ssh_config and ssh.options")
        return self._answers.setdefault(words, output.decode(errors="replace"))

    def abandon(self, words: Words) -> None:
        """A `Match exec` in ssh_config can hang."""
        _kill(self._running.pop(words, None))

    def close(self) -> None:
        for words in list(self._running):
            self.abandon(words)
        while self._logins:
            _kill(self._logins.popitem()[1].child)

    def _is_answered(self, words: Words) -> bool:
        return words in self._answers or (words in self._running and self._running[words].poll() == 0)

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


def spawn(argv: Sequence[str], env: Mapping[str, str] | None) -> subprocess.Popen[bytes]:
    """Its own session keeps the terminal's Ctrl-C from it, and leaves ssh no terminal to prompt on."""
    pipe = subprocess.PIPE
    return subprocess.Popen(argv, 0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True, env=env)


def _words(host: Host, ssh: "Ssh | None") -> Words:
    return *sshflags.arguments(host, ssh), "--", host.name


def _kill(child: subprocess.Popen[bytes] | None) -> None:
    if child and child.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
