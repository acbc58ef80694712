"""Whatever goes in, only a result or a clear error comes out."""

import json
from contextlib import suppress
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orch.inputs import envfile, hostfile, jobfile
from orch.model.spec import JobSpec
from orch.model.text import InputError, decode
from orch_agent.protocol import messages, wire

PIECES = [
    *["n1", "slots", "port", "export", "A", "0", "8", "²", "٣", "99999999999", "fd00::", "localhost", "<<"],
    *"=:@[]{}-,#$~'\"`\\%&*!|>?. \t\n\r\u00a0\ufeff\x85\u2028",
]
PIECES += [f"\n{key}: " for key in JobSpec.model_fields] + ["script: x\n", "${", "$(", "null"]
files = st.binary() | st.lists(st.sampled_from(PIECES), max_size=25).map(lambda pieces: "".join(pieces).encode())
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["seq", "rank", "name"]), inner),
    max_leaves=6,
)


@pytest.mark.parametrize("parse", [hostfile.parse, envfile.parse, jobfile.parse])
@settings(max_examples=1500)
@given(data=files)
def test_parsers(parse, data):
    try:
        parse(decode(data, "file"), "file")
    except InputError as error:
        assert str(error).startswith("file:")


@settings(max_examples=1000)
@given(
    st.binary()
    | st.tuples(st.sampled_from([kind.__name__ for kind in get_args(messages.Message)]) | documents, documents)
)
def test_the_frame_decoder(case):
    header = case if isinstance(case, bytes) else json.dumps(case).encode()
    for data in (header, wire.PREFIX.pack(len(header), 0) + header):
        with suppress(wire.WireError):
            assert all(isinstance(message, messages.Message) for message in wire.Decoder().feed(data))


@given(st.lists(st.builds(messages.Output) | st.builds(messages.Signal) | st.builds(messages.Stop)), st.integers(1, 50))
def test_frames_survive_any_split(sent, step):
    data, decoder = b"".join(map(wire.encode, sent)), wire.Decoder()
    received = [message for at in range(0, len(data), step) for message in decoder.feed(data[at : at + step])]
    assert [(type(message), message) for message in received] == [(type(message), message) for message in sent]


def test_a_newer_peers_extra_field_is_passed_over():
    header = b'["Credit",{"seq":3,"later":1}]'
    assert wire.Decoder().feed(wire.PREFIX.pack(len(header), 0) + header) == [messages.Credit(3)]


def test_a_newer_peers_unknown_message_and_a_sign_of_life_are_passed_over():
    header = b'["Later",{"seq":3}]'
    data = wire.PREFIX.pack(len(header), 2) + header + b"xx" + wire.PREFIX.pack(0, 0) + wire.encode(messages.Credit(4))
    assert wire.Decoder().feed(data) == [messages.Credit(4)]
