"""`orch server` and `orch agent`."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from orch.concurrency.spool import Spool
from orch.inputs import submission
from orch.model.hosts import Host
from orch.model.text import InputError, printable
from orch.runtime import sockets
from orch.runtime.client import LocalClient, Unreachable
from orch.runtime.service import Service
from orch.store.files import FORMAT, write_private
from orch.store.home import Home
from orch.store.locks import take_lock
from orch_agent.contain import procs

from .foreground import raise_file_limit

Tls = tuple[str | None, str | None]

_log = Spool()


def _say(text: str) -> None:
    def write() -> None:
        with suppress(OSError):
            os.write(sys.stderr.fileno(), f"orch: {printable(text)}\n".encode())

    _log.put(write)


def server(listen: str, pool: str | None, tls: Tls, insecure: bool, names: Sequence[str]) -> None:
    if any(tls) and not all(tls):
        raise InputError("--tls-cert and --tls-key go together; give both")
    hosts = submission.read_hostfile(pool).hosts if pool else ()
    home = Home()
    try:
        home.create()
        if take_lock(home.path / "server.lock", wait=1) is None:
            raise InputError(f"a server already runs for {home.path}; end it with `orch server --stop`")
        try:
            tcp = sockets.listen_tcp("127.0.0.1:8470" if listen == "auto" else listen, insecure or all(tls))
        except InputError:
            if listen != "auto":
                raise
            tcp = sockets.listen_tcp("127.0.0.1:0", False)
        unix = sockets.listen_unix(home.path / "server.sock")
    except OSError as error:
        raise InputError(f"{home.path}: {error.strerror}; set ORCH_HOME to a folder that you can write") from None
    with suppress(OSError):  # a full disk must not keep the server from adopting its jobs
        address = {"format": FORMAT, "url": sockets.url(tcp, all(tls))}
        write_private(home.path / "server.json", json.dumps(address).encode())
    raise_file_limit()
    own = [socket.gethostname(), socket.gethostname().partition(".")[0], listen.rpartition(":")[0]]
    asyncio.run(_serve(home, hosts, tcp, unix, tls, [*own, *names]))


async def _serve(
    home: Home, pool: Sequence[Host], tcp: socket.socket, unix: socket.socket, tls: Tls, names: Sequence[str]
) -> None:
    from orch.web import access, app

    tokens = access.Tokens(*map(home.token, ("control", "read", "agent")))
    service = Service(home, pool, _say)
    application = app.create(service, tokens, names)
    try:
        servers = [app.Server(application, tcp, *tls), app.Server(application, unix)]
    except OSError as error:
        raise InputError(f"--tls-cert and --tls-key could not be loaded: {error}") from None
    service.adopt()
    _say(f"dashboard at {sockets.url(tcp, all(tls))}/#token={tokens.read}")
    _say("`orch token` prints the control token")
    leave = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, leave.set)
    await leave.wait()
    await asyncio.gather(*(server.finish_requests(0.3) for server in servers))
    await asyncio.gather(*(runner.journal.saved(2) for runner in service.runners.values()))
    _say("stopped; running jobs go on, and a server that starts within their lease adopts them")
    await _log.drain(1)
    os._exit(0)  # the supervisor stops, the jobs do not: nothing may get to release them


def _address(home: Home) -> dict[str, str]:
    try:
        return dict(json.loads((home.path / "server.json").read_bytes()))
    except (OSError, ValueError):
        raise Unreachable(f"{home.path}/server.json cannot be read; restart the server") from None


def stop_server() -> None:
    client = LocalClient(Home())
    if not client.server_runs:
        raise InputError("no server runs")
    # The socket's peer is the server for certain, which a stored pid is not.
    with socket.socket(socket.AF_UNIX) as connection, sockets.short_path(client.home.path / "server.sock") as name:
        pid = procs.own_peer(connection) if connection.connect_ex(name) == 0 else None
    if not pid:
        raise Unreachable("the server runs on another machine; stop it there")
    os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + 15
    while client.server_runs:
        if time.monotonic() > deadline:
            raise Unreachable(f"the server, pid {pid}, does not stop")
        time.sleep(0.05)


def dashboard() -> None:
    client = LocalClient(Home())
    client.start_server()
    print(f"{_address(client.home)['url']}/#token={client.home.token('read')}")


def agent(url: str, name: str | None) -> None:
    from orch.transport.standing import StandingAgent

    if not re.fullmatch(r"https?://[^\s/]+(/\S*)?", url):
        raise InputError("--server: give the server's address, as in http://head:8470")
    token = os.environ.get("ORCH_TOKEN") or Home().token("agent")
    try:
        asyncio.run(StandingAgent(url, name or socket.gethostname(), token, _say).run())
    except ValueError as error:
        raise InputError(f"--server or ORCH_TOKEN is malformed ({type(error).__name__})") from None
