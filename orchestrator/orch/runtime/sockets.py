"""The coordinator's listening sockets. They are bound before the web stack is loaded, so callers can queue."""

import ipaddress
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orch.model.text import InputError, quote


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A name for a unix socket that fits the kernel's 108 bytes, however deep its folder is."""
    fd = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{path.name}"
    finally:
        os.close(fd)


def listen_unix(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with short_path(path) as name:
        listener.bind(name)
    path.chmod(0o600)  # before listen, so nobody else ever gets in
    listener.listen(512)
    return listener


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen_tcp(address: str, exposed_ok: bool) -> socket.socket:
    match = re.fullmatch(r"\[?(.*?)\]?:([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise InputError(f"--listen {quote(address)}: write HOST:PORT, as in 127.0.0.1:8470")
    host = match[1] or "127.0.0.1"
    if not is_loopback(host) and not exposed_ok:
        raise InputError(
            f"--listen {address} would send tokens over the network in clear; use an ssh tunnel, "
            "or give `orch server` --tls-cert and --tls-key, or --insecure on a network that you trust"
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, int(match[2])), family=family, backlog=512)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise InputError(f"cannot listen on {address}: {reason}; choose another with --listen") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url(listener: socket.socket, tls: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"{'https' if tls else 'http'}://{host}:{port}"
