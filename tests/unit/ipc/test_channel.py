import asyncio
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.core.errors import ConfigError, ErrorInfo, InvalidRequest, LinkError
from dyn_cli.core.request import Request, Sampling
from dyn_cli.ipc.channel import HEADER, MessageChannel, encode_frame
from dyn_cli.ipc.link import AbortRequest, GenerateRequest, ToWorker


async def received_from(data):
    """The messages in `data`, and the error that ends them."""
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
    channel, messages = MessageChannel(*await asyncio.open_unix_connection(sock=ours), ToWorker), []
    try:
        while True:
            messages.append(await channel.receive())
    except LinkError as error:
        return messages, str(error)
    finally:
        await channel.close()


async def test_messages_arrive_in_order_up_to_a_torn_frame():
    data = (
        encode_frame(AbortRequest(1))
        + encode_frame(AbortRequest(2))
        + encode_frame(AbortRequest(3))[:-1]
    )
    assert await received_from(data) == (
        [AbortRequest(1), AbortRequest(2)],
        "the connection closed",
    )


async def test_a_newer_peers_extra_fields_are_skipped():
    messages, _ = await received_from(encode_frame({"type": "Abort", "stream": 1, "reason": "new"}))
    assert messages == [AbortRequest(1)]


@pytest.mark.parametrize(
    ("data", "message"), [(b"\xff" * 4, "over the limit"), (encode_frame([1]), "could not be read")]
)
async def test_garbage_is_a_link_error(data, message):
    assert message in (await received_from(data))[1]


FRAME = encode_frame(
    GenerateRequest(1, Request(id="r", token_ids=[1], sampling=Sampling(max_tokens=1)))
)


@given(st.integers(0, len(FRAME)), st.binary(max_size=4) | st.just(b"\x91" * 20_000), st.booleans())
def test_any_damage_gives_messages_or_a_link_error(at, noise, reframed):
    data = FRAME[:at] + noise + FRAME[at + len(noise) :]
    if reframed:
        data = HEADER.pack(len(data) - HEADER.size) + data[HEADER.size :]
    messages, error = asyncio.run(received_from(data))
    assert error
    assert all(isinstance(message, GenerateRequest) for message in messages)


async def test_endless_nesting_is_a_link_error():
    payload = (
        encode_frame({"type": "Abort", "stream": 1, "new": 0})[HEADER.size : -1] + b"\x91" * 20_000
    )
    assert "could not be read" in (await received_from(HEADER.pack(len(payload)) + payload))[1]


@pytest.mark.parametrize("error", [ConfigError("a"), InvalidRequest("b", "top_k")])
def test_an_error_keeps_its_type_between_processes(error):
    copy = ErrorInfo.from_error(error).to_error()
    assert (type(copy), copy.args, vars(copy)) == (type(error), error.args, vars(error))
