"""A link that carries one question and starts no agent."""

import asyncio

from orch.model.hosts import Host
from orch_agent.protocol import messages as m
from orch_agent.protocol import wire

from .channel import Dial
from .errors import DialError

_LIMIT = 30.0


async def clean(dial: Dial, host: Host, python: str, order: m.Clean) -> m.Cleaned:
    link = await dial(host, python)
    try:
        link.write(wire.encode(order))
        decoder = wire.Decoder()
        async with asyncio.timeout(_LIMIT):
            while data := await link.read():
                for message in decoder.feed(data):
                    if isinstance(message, m.Cleaned):
                        await link.wait_ended(2)
                        return message
    except (TimeoutError, wire.WireError):
        pass
    finally:
        link.close()
    raise DialError("it gave no answer; look at it with `ssh`")


async def login_problem(dial: Dial, host: Host, python: str) -> str:
    """Empty if orch can run there."""
    try:
        await clean(dial, host, python, m.Clean(dry_run=True))
    except DialError as error:
        return str(error)
    return ""
