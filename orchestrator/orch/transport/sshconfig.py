"""What OpenSSH would do for a host, according to `ssh -G`, and whether asyncssh can do the same."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from orch.model.hosts import Host
from orch.model.spec import Ssh

from . import process
from .channel import DialError

Settings = dict[str, list[str]]

_TAKES_VALUE = "BbcDEeFIiJLlmOoPpRSWw"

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
        if words and re.fullmatch(f"-[{_TAKES_VALUE}]", words[-1]):
            words.append(option)
        elif option.startswith("-"):
            try:
                words += shlex.split(option)
            except ValueError:
                raise DialError("an entry of ssh.options has an unclosed quote") from None
        else:
            words += ["-o", option]
    return words


def split_flags(words: Sequence[str]) -> list[list[str]]:
    """Each of ssh's flags by itself, with its value: -4Mp22 gives -4, -M and -p 22."""
    flags, rest = [], iter(words)
    for word in rest:
        match = re.fullmatch(f"-([^{_TAKES_VALUE}]*)(?:([{_TAKES_VALUE}])(.*))?", word, re.DOTALL)
        flags += [[f"-{letter}"] for letter in match[1]] if match else [[word]]
        if match and match[2]:
            flags.append([f"-{match[2]}", match[3] or next(rest, "")])
    return flags


async def query(words: Sequence[str]) -> Settings:
    child, output = await process.start(["ssh", "-G", "-T", *words]), b""
    try:
        while data := await child.read():
            output += data
    finally:
        child.close()
    if child.status:
        said = next(iter(child.take_stderr()), f"status {child.status}")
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
