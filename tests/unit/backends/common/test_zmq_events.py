"""`KvEventSubscriber` against a fake publisher, which can be made to lose batches."""

import asyncio
import tempfile

import msgspec
import pytest
import zmq
import zmq.asyncio

from dyn_cli.backends.common.zmq_events import KvEventSubscriber
from dyn_cli.core.blocks import (
    AllBlocksCleared,
    BlocksRemoved,
    BlocksStored,
    hash_blocks,
    root_hash,
)
from dyn_cli.kvcache.events.checkpoints import CheckpointTracker
from dyn_cli.kvcache.events.translation import HashTranslator

HASHES = hash_blocks([1, 2, 3, 4], 2, root_hash())


def stored_event(block, parent, tokens, group=0, **more):
    return {
        "type": "BlockStored",
        "block_hashes": [block],
        "parent_block_hash": parent,
        "token_ids": tokens,
        "group_idx": group,
        "medium": "GPU",
    } | more


def removed_event(block, group=0):
    return {"type": "BlockRemoved", "block_hashes": [block], "group_idx": group}


async def receive_events(batches, *, lost=(), replayable=True, group=0, checkpoints=None):
    """Publish the batches, except those whose numbers are in `lost`, and return the translation.

    An extra last batch marks the end.
    """
    frames = [
        [b"", n.to_bytes(8), msgspec.msgpack.encode([0.0, events, 0])]
        for n, events in enumerate([*batches, [stored_event(99, None, [0, 0], group=None)]])
    ]
    last, seen = BlocksStored(hash_blocks([0, 0], 2, root_hash())), asyncio.Queue()
    with (
        tempfile.TemporaryDirectory() as directory,
        zmq.asyncio.Context() as context,
        context.socket(zmq.XPUB) as publisher,
        context.socket(zmq.ROUTER) as replay,
    ):
        publisher.bind(f"ipc://{directory}/events")
        replay.bind(f"ipc://{directory}/replay")
        subscriber = KvEventSubscriber(
            f"ipc://{directory}/events",
            f"ipc://{directory}/replay",
            HashTranslator(2, min_block_size=2),
            group,
            checkpoints,
        )
        task = asyncio.create_task(subscriber.run(lambda events: [*map(seen.put_nowait, events)]))
        async with asyncio.timeout(60):
            await publisher.recv()  # the subscription
            for n, frame in enumerate(frames):
                if n not in lost:
                    await publisher.send_multipart(frame)
            if lost:
                client, _, start = await replay.recv_multipart()
                kept = frames[int.from_bytes(start) :] if replayable else []
                for frame in [*kept, [b"", b"\xff" * 8, b""]]:
                    await replay.send_multipart([client, b"", *frame])
            events = []
            while (event := await seen.get()) != last:
                events.append(event)
        task.cancel()
        await asyncio.wait([task])
    return events


@pytest.mark.parametrize("lost", [(), (0,), (1,)])
async def test_lost_batches_are_replayed(lost):
    batches = [
        [stored_event(2**63, None, [1, 2])],
        [stored_event(11, 2**63, [3, 4])],
        [removed_event(11)],
    ]
    assert await receive_events(batches, lost=lost) == [
        BlocksStored(HASHES[:1]),
        BlocksStored(HASHES[1:]),
        BlocksRemoved(HASHES[1:]),
    ]


async def test_a_gap_that_cannot_be_replayed_clears_the_rank():
    batches = [[stored_event(10, None, [1, 2])], [removed_event(10)]]
    assert await receive_events(batches, lost=(1,), replayable=False) == [
        BlocksStored(HASHES[:1]),
        AllBlocksCleared(),
    ]


async def test_only_the_full_attention_group_counts():
    events = [
        stored_event(10, None, [1, 2]),
        stored_event(10, None, [1, 2], group=1),
        removed_event(10),
    ]
    assert await receive_events([events], group=1) == [BlocksStored(HASHES[:1])]


async def test_a_mamba_group_that_reports_first_gives_checkpoints():
    """A Mamba event has the tokens of the whole range, but only the hash of the block it keeps."""
    state = stored_event(11, None, [1, 2, 3, 4])
    attention = state | {"block_hashes": [10, 11], "group_idx": 1}
    batches = [[state, attention], [removed_event(11)]]
    assert await receive_events(batches, group=1, checkpoints=CheckpointTracker({0: 1})) == [
        BlocksStored(HASHES),
        BlocksStored([], checkpoints=HASHES[1:]),
        BlocksRemoved([], checkpoints=HASHES[1:]),
    ]


@pytest.mark.parametrize(
    ("fields", "salt", "adapter"),
    [
        ({"extra_keys": [["s"]]}, "s", None),
        ({"extra_keys": [["a"]], "lora_name": "a"}, None, "a"),
        ({"extra_keys": [["a", "s"]], "lora_name": "a"}, "s", "a"),
        ({"cache_salt": "s", "lora_name": "a"}, "s", "a"),
        ({"token_ids": [[1, 2], [2, 3]]}, None, None),
    ],
)
async def test_each_engines_spelling_of_salts_adapters_and_tokens_is_read(fields, salt, adapter):
    expected = hash_blocks([1, 2], 2, root_hash(salt, adapter))
    assert await receive_events([[stored_event(10, None, [1, 2], **fields)]]) == [
        BlocksStored(expected)
    ]


async def test_each_medium_maps_to_its_tier():
    events = [
        stored_event(10, None, [1, 2]),
        stored_event(10, None, [], medium="CPU"),  # vLLM's connector need not repeat the tokens
        removed_event(10),
        stored_event(11, 10, [3, 4], medium="CPU_PINNED"),
        stored_event(11, 10, [3, 4], medium="EXTERNAL"),
        removed_event(10) | {"medium": "CPU"},
    ]
    assert await receive_events([events]) == [
        BlocksStored(HASHES[:1]),
        BlocksStored(HASHES[:1], "host"),
        BlocksRemoved(HASHES[:1]),
        BlocksStored(HASHES[1:], "host"),
        BlocksRemoved(HASHES[:1], "host"),
    ]
