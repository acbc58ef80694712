"""A channel through a child process: a local shell, OpenSSH or srun."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import cast

from .channel import Channel, DialError


class ProcessChannel(Channel, asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        super().__init__()
        self._transport: asyncio.SubprocessTransport | None = None
        self._open = {1, 2}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        (self.feed if fd == 1 else self.feed_stderr)(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open.discard(fd)
        self._maybe_end()

    def process_exited(self) -> None:
        self.status = self._transport.get_returncode() if self._transport else None
        self._maybe_end()

    def _maybe_end(self) -> None:
        if self.status is not None and not self._open:
            self.feed_end()
        elif self.status is not None or 1 not in self._open:
            # A ControlPersist master or a ProxyCommand may hold a pipe open for ever.
            asyncio.get_running_loop().call_later(0.2, self.feed_end)

    def write(self, data: bytes) -> None:
        stdin = self._transport.get_pipe_transport(0) if self._transport else None
        if stdin and not stdin.is_closing():
            cast(asyncio.WriteTransport, stdin).write(data)

    def close(self) -> None:
        if self._transport and not self._transport.is_closing():
            if self._transport.get_returncode() is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._transport.get_pid(), signal.SIGKILL)  # with any ProxyCommand
            for fd in (0, 1, 2):
                if pipe := self._transport.get_pipe_transport(fd):
                    pipe.close()
            # Closing the transport of a child that has not been collected would race asyncio's own wait for it.
            asyncio.get_running_loop().call_later(0.5, self._transport.close)
            self._transport = None
        self.feed_end()


async def start(argv: Sequence[str], env: Mapping[str, str] | None = None) -> ProcessChannel:
    try:
        # Its own session keeps the terminal's Ctrl-C from it, and leaves ssh no terminal to prompt on.
        _, channel = await asyncio.get_running_loop().subprocess_exec(
            ProcessChannel, *argv, start_new_session=True, env=env
        )
    except OSError as error:
        raise DialError(f"{argv[0]} could not be run on this machine ({error.strerror}); install it") from None
    return channel
