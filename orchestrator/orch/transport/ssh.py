"""Logging in: asyncssh for many hosts whose settings are plain, and the system's ssh otherwise."""

import asyncio
import os
import random
import re
import time
from collections import defaultdict

from orch.model.hosts import Host
from orch.model.spec import Ssh

from . import process, sshconfig
from .bootstrap import BootError, boot
from .channel import COMMAND, Channel, DialError

_CONNECT_TIMEOUT = 15
_RETRY_FOR = 40.0
_FEW = 12  # up to here, ssh processes on all cores finish before asyncssh has been imported and done its logins
_IN_FLIGHT, _IN_FLIGHT_PER_GATEWAY = 48, 8  # sshd starts to drop logins at ten

_DROPPED = re.compile(r"exchange_identification|Connection (reset|closed|lost)|MaxStartups|[Ss]ession open refused")
_FIXES = {
    r"IDENTIFICATION HAS CHANGED": "its host key has changed; if you expect that, run `ssh-keygen -R HOST`",
    r"Host key (verification|is not)": "host key verification failed: the key is unknown; check it with `ssh HOST`",
    r"Permission denied|Too many auth": "login refused (permission denied); `ssh HOST` must work without a password",
    r"Connection refused": "connection refused; check that sshd runs there, and the port",
    r"Could not resolve|Name or service|name resolution": "the name could not be resolved; check its spelling",
    r"No route to host|is unreachable": "no route to host; check that it is up",
    r"timed out": "the connection timed out; check that it is up",
}


def _explain(said: str) -> str:
    return next((fix for pattern, fix in _FIXES.items() if re.search(pattern, said)), "")


class Dropped(DialError):
    """sshd turned the login away for now, as it does in a burst."""


class SshDialer:
    def __init__(self, ssh: Ssh, lease: float, hosts: int) -> None:
        self._many = hosts > _FEW
        self._ssh = ssh
        self._lease = lease
        self._resolved: dict[str, sshconfig.Resolved] = {}
        self._defaults: asyncio.Task[sshconfig.Settings] | None = None
        self._direct = asyncio.Semaphore(_IN_FLIGHT)
        self._gates: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_IN_FLIGHT_PER_GATEWAY))

    async def dial(self, host: Host, python: str) -> Channel:
        words = [*sshconfig.arguments(host, self._ssh), "--", host.name]
        async with self._direct, asyncio.timeout(_CONNECT_TIMEOUT * 2):
            target = await self._resolve(host, words)
        give_up, pause = None, 0.1
        while True:
            try:
                async with self._gates[target.gateway] if target.gateway else self._direct:
                    give_up = give_up or time.monotonic() + (_RETRY_FOR if target.gateway else _RETRY_FOR / 4)
                    async with asyncio.timeout(_CONNECT_TIMEOUT * 4):
                        return await self._log_in(words, target, python)
            except Dropped:
                if time.monotonic() > (give_up or 0):
                    raise
            await asyncio.sleep(random.uniform(pause / 2, pause * 2))
            pause = min(pause * 1.5, 1.5)

    async def _resolve(self, host: Host, words: list[str]) -> sshconfig.Resolved:
        if host.name not in self._resolved:
            self._defaults = self._defaults or asyncio.create_task(sshconfig.query(["-F", os.devnull, "host"]))
            defaults, settings = await asyncio.gather(asyncio.shield(self._defaults), sshconfig.query(words))
            self._resolved[host.name] = sshconfig.resolve(settings, defaults)
        return self._resolved[host.name]

    async def _log_in(self, words: list[str], target: sshconfig.Resolved, python: str) -> Channel:
        pythons, wanted = ("python3", python, "python"), self._ssh.transport
        if wanted == "asyncssh" and target.gateway:
            raise DialError("it is behind a jump host, which needs the system's ssh; set ssh.transport: auto")
        if wanted == "asyncssh" or (wanted == "auto" and target.plain and self._many):
            from . import asyncssh_channel

            try:
                channel = await asyncssh_channel.connect(target, _CONNECT_TIMEOUT)
            except TimeoutError:
                raise DialError(_explain("timed out")) from None
            except DialError as error:
                # OpenSSH may know a way in that asyncssh lacks: Kerberos, a security key, accept-new.
                if wanted == "asyncssh" or "No route" in str(error):
                    kind = Dropped if _DROPPED.search(str(error)) else DialError
                    raise kind(_explain(str(error)) or str(error)) from None
            else:
                return await boot(channel, *pythons)
        try:
            env = os.environ | {"SSH_ASKPASS_REQUIRE": "never"}
            return await boot(await process.start(["ssh", *self._options(target), *words, COMMAND], env), *pythons)
        except BootError as error:
            if error.status != 255:
                raise
            reason = _explain("\n".join(error.said))
            kind = Dropped if not reason and _DROPPED.search("\n".join(error.said)) else DialError
            raise kind(reason or f"ssh failed: {error}") from None

    def _options(self, target: sshconfig.Resolved) -> list[str]:
        options = {
            "BatchMode": "yes",
            "RemoteCommand": "none",
            "ClearAllForwardings": "yes",
            "ForwardX11": "no",
            # An ssh whose launcher was killed must end even behind a cut cable, but never before the lease does.
            "ServerAliveInterval": 5,
            "ServerAliveCountMax": int(self._lease / 5) + 2,
        }
        if self._ssh.transport == "auto" and target.plain:
            options["KexAlgorithms"] = ",".join(target.key_exchanges)
        if target.first("connecttimeout") in ("", "none"):
            options["ConnectTimeout"] = _CONNECT_TIMEOUT
        if target.first("loglevel") in ("QUIET", "SILENT", "FATAL"):
            options["LogLevel"] = "ERROR"  # or a failure would have no reason
        return ["-T", *(f"-o{key}={value}" for key, value in options.items())]
