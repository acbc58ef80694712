"""A channel through asyncssh, which needs no process and less CPU per host, but is slow to import."""

import os
import pwd
import threading
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

from orch.concurrency.spool import in_thread

from .channel import Channel
from .errors import DialError
from .shell import COMMAND
from .sshconfig import Resolved

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it names ciphers that the cryptography package has deprecated
    import asyncssh
    from asyncssh import encryption, kex, mac

_loading = threading.Lock()

Files = tuple[tuple[str, int], ...]  # paths and modification times, so that a server sees edits


class _Session(Channel, asyncssh.SSHClientSession[bytes]):
    stops_with_us = True

    def __init__(self, connection: asyncssh.SSHClientConnection) -> None:
        super().__init__()
        self._connection = connection
        self._channel: asyncssh.SSHClientChannel[bytes] | None = None

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: int | None) -> None:
        (self.feed_stderr if datatype else self.feed)(data)

    def exit_status_received(self, status: int) -> None:
        self.status = status

    def connection_lost(self, exc: Exception | None) -> None:
        self.feed_end()

    def write(self, data: bytes) -> None:
        if self._channel:
            with suppress(OSError):
                self._channel.write(data)

    def close(self) -> None:
        self._connection.close()
        self._connection.abort()
        self.feed_end()


def _files(paths: list[str]) -> Files:
    home = pwd.getpwuid(os.getuid()).pw_dir  # OpenSSH goes by this, not by $HOME
    found = []
    for path in paths:
        path = home + path[1:] if path.startswith("~/") else path
        with suppress(OSError):
            found.append((path, os.stat(path).st_mtime_ns))
    return tuple(found)


@lru_cache(maxsize=16)
def _known_hosts(files: Files) -> asyncssh.SSHKnownHosts:
    known = asyncssh.SSHKnownHosts()
    for path, _ in files:
        with open(path, errors="replace") as file:
            known.load(file.read())
    return known


@lru_cache(maxsize=16)
def _keys(files: Files) -> list[Any]:
    keys: list[Any] = []
    for path, _ in files:
        with suppress(OSError, ValueError):  # one with a passphrase is the ssh agent's to use
            keys += asyncssh.load_keypairs([path])
    return keys


def _algorithms(allowed: list[str], supported: list[bytes]) -> list[str]:
    return [name for name in allowed if name.encode() in supported]


def _credentials(target: Resolved) -> tuple[asyncssh.SSHKnownHosts, list[Any]]:
    trusted = f"{target.first('userknownhostsfile')} {target.first('globalknownhostsfile')}".split()
    with _loading:  # or each host's thread would parse the same files
        return _known_hosts(_files(trusted)), _keys(_files(target.settings.get("identityfile", [])))


async def connect(target: Resolved, timeout: float) -> Channel:
    settings = target.settings
    try:
        known_hosts, keys = await in_thread(lambda: _credentials(target))
        connection = await asyncssh.connect(
            target.first("hostname"),
            int(target.first("port")),
            config=None,
            username=target.first("user"),
            known_hosts=known_hosts,
            client_keys=keys or (),
            agent_path=None if target.first("identitiesonly") == "yes" else os.environ.get("SSH_AUTH_SOCK"),
            preferred_auth=["publickey"],
            gss_host=None,
            x509_trusted_certs=None,
            kex_algs=_algorithms(target.key_exchanges, kex.get_kex_algs()),
            encryption_algs=_algorithms(target.ciphers, encryption.get_encryption_algs()),
            mac_algs=_algorithms(target.first("macs").split(","), mac.get_mac_algs()),
            compression_algs=["none"],
            connect_timeout=timeout,
        )
        try:
            _, session = await connection.create_session(
                lambda: _Session(connection),
                COMMAND,
                encoding=None,
                send_env=settings.get("sendenv", []),
                window=8 << 20,
                max_pktsize=128 << 10,
            )
        except BaseException:
            connection.abort()
            raise
    except TimeoutError:
        raise
    except (OSError, ValueError, asyncssh.Error) as error:
        number = getattr(error, "errno", None) or 0
        raise DialError(os.strerror(number) if number > 0 else str(error)) from None
    assert isinstance(session, _Session)
    return session
