"""Frames: two lengths, a JSON header, and the raw bytes of the message's `data` field.

A frame with no header is a sign of life, and holds no message.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from typing import Any, Literal, Union, get_args, get_origin

from .messages import Message

PREFIX = struct.Struct(">II")
MAX_FRAME = 64 << 20


def _json_types(kind: Any) -> Any:
    if get_origin(kind) is Union:
        return tuple(map(_json_types, get_args(kind)))
    if get_origin(kind) is Literal:
        return str
    kind = get_origin(kind) or kind
    return (int, float) if kind is float else dict if issubclass(kind, dict) else kind


_CLASSES = {cls.__name__: cls for cls in get_args(Message)}
_FIELDS = {
    name: {field: _json_types(kind) for field, kind in cls.__annotations__.items()} for name, cls in _CLASSES.items()
}
_RECORDS = {  # the fields that are lists of named tuples, which JSON turns into plain lists
    name: {
        field: get_args(kind)[0]
        for field, kind in cls.__annotations__.items()
        if get_origin(kind) is list and hasattr(get_args(kind)[0], "_fields")
    }
    for name, cls in _CLASSES.items()
}
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class WireError(Exception):
    """The peer sent bytes that are not this protocol."""


def encode(message: Message) -> bytes:
    fields = message._asdict()
    data: bytes = fields.pop("data", b"")
    header = _to_json([type(message).__name__, fields]).encode()
    return b"".join((PREFIX.pack(len(header), len(data)), header, data))


def _decode(header: bytes, data: bytes, parse: Callable[[bytes], Any]) -> Message | None:
    try:
        name, fields = parse(header)
        if name not in _FIELDS:
            return None  # from a later release
        fields["data"] = data
        kinds = _FIELDS[name]
        known = {field: fields[field] for field in kinds if field in fields}
        for field, record in _RECORDS[name].items():
            known[field] = [record(*entry) for entry in known[field]]
        message: Message = _CLASSES[name](**known)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise WireError("a frame holds no message") from error
    for field, value in known.items():
        if not isinstance(value, kinds[field]):
            raise WireError(f"{name}.{field} has the wrong type")
    return message


class Decoder:
    def __init__(self, parse: Callable[[bytes], Any] = json.loads) -> None:
        self._parse = parse
        self._buffer = bytearray()

    @property
    def mid_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[Message]:
        buffer = self._buffer
        buffer += data
        messages, start = [], 0
        with memoryview(buffer) as view:
            while len(buffer) - start >= PREFIX.size:
                header_size, data_size = PREFIX.unpack_from(buffer, start)
                if header_size + data_size > MAX_FRAME:
                    raise WireError(f"a frame claims {header_size + data_size} bytes")
                middle = start + PREFIX.size + header_size
                end = middle + data_size
                if end > len(buffer):
                    break
                if header_size:
                    message = _decode(bytes(view[start + PREFIX.size : middle]), bytes(view[middle:end]), self._parse)
                    if message is not None:
                        messages.append(message)
                start = end
        del buffer[:start]
        return messages
