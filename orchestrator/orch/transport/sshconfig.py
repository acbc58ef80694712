"""What OpenSSH would do for a host, according to `ssh -G`, and whether asyncssh can do the same."""

import asyncio
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from orch.model.hosts import Host
from orch.model.spec import Ssh

from .channel import DialError

Settings = dict[str, list[str]]

# sntrup761, the default of OpenSSH 9.0 to 9.9, costs 80 ms of CPU a login.
_CHEAP_EXCHANGES = ("mlkem768x25519-sha256", "curve25519-sha256")

# A host is plain if only these differ from OpenSSH's defaults. We honour them, or they cannot change who is trusted.
_UNDERSTOOD = frozenset(
    """host user hostname port identityfile identitiesonly userknownhostsfile globalknownhostsfile sendenv
    stricthostkeychecking hashknownhosts updatehostkeys gssapiauthentication kexalgorithms ciphers macs loglevel
    serveraliveinterval serveralivecountmax tcpkeepalive connecttimeout batchmode passwordauthentication
    forwardx11trusted addkeystoagent requesttty""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Resolved:
    settings: Settings
    plain: bool
    key_exchanges: list[str]  # those that the user allows, in the order to offer them

    def first(self, key: str) -> str:
        return self.settings.get(key, [""])[0]

    @property
    def gateway(self) -> str:
        """What logins share on their way, if anything."""
        return self.first("proxyjump") or self.first("proxycommand")


def arguments(host: Host, ssh: Ssh) -> list[str]:
    """The user's part of an ssh command line. The hostfile comes first, because for ssh the first value wins."""
    words = []
    for flag, value in (("-l", host.user or ssh.user), ("-p", host.port or ssh.port), ("-i", ssh.identity)):
        words += [flag, str(value)] if value else []
    for option in ssh.options:
        if words and re.fullmatch("-[BbcDEeFIiJLlmOoPpRSWw]", words[-1]):
            words.append(option)
        elif option.startswith("-"):
            try:
                words += shlex.split(option)
            except ValueError:
                raise DialError("an entry of ssh.options has an unclosed quote") from None
        else:
            words += ["-o", option]
    return words


async def query(words: Sequence[str]) -> Settings:
    try:
        child = await asyncio.create_subprocess_exec(
            "ssh", "-G", "-T", *words, stdin=subprocess.DEVNULL, stdout=-1, stderr=-1, start_new_session=True
        )
    except OSError as error:
        raise DialError(f"ssh could not be run on this machine ({error.strerror}); install openssh-client") from None
    try:
        output, errors = await child.communicate()
    finally:
        if child.returncode is None:
            child.kill()
    if child.returncode:
        said = errors.decode(errors="replace").strip().partition("\n")[0]
        raise DialError(f"ssh rejects its settings: {said}; check ssh_config and ssh.options")
    settings: Settings = {}
    for line in output.decode(errors="replace").splitlines():
        key, _, value = line.partition(" ")
        settings.setdefault(key.lower(), []).append(value)
    return settings


def resolve(settings: Settings, defaults: Settings) -> Resolved:
    changed = {key for key in settings.keys() | defaults.keys() if settings.get(key) != defaults.get(key)}
    tokens = any("%" in value or "$" in value for value in settings.get("identityfile", []))
    exchanges, usual = (found.get("kexalgorithms", [""])[0].split(",") for found in (settings, defaults))
    if exchanges[0] == usual[0]:  # the user has stated no preference of their own
        exchanges.sort(key=lambda name: name not in _CHEAP_EXCHANGES)
    return Resolved(settings, changed <= _UNDERSTOOD and not tokens, exchanges)
