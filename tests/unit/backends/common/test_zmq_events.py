"""The follower against a publisher that loses batches, which the real one cannot be made to do."""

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

OURS = hash_blocks([1, 2, 3, 4], 2, root_hash())


def stored(block, parent, tokens, group=0, **more):
    return {
        "type": "BlockStored",
        "block_hashes": [block],
        "parent_block_hash": parent,
        "token_ids": tokens,
        "group_idx": group,
        "medium": "GPU",
    } | more


def removed(block, group=0):
    return {"type": "BlockRemoved", "block_hashes": [block], "group_idx": group}


async def follow(batches, *, lost=(), replayable=True, group=0, checkpoints=None):
    """What the follower makes of the batches, up to a last one that marks the end."""
    frames = [
        [b"", n.to_bytes(8), msgspec.msgpack.encode([0.0, events, 0])]
        for n, events in enumerate([*batches, [stored(99, None, [0, 0], group=None)]])
    ]
    last, seen = BlocksStored(hash_blocks([0, 0], 2, root_hash())), asyncio.Queue()
    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.asyncio.Context() as context,
        context.socket(zmq.XPUB) as publisher,
        context.socket(zmq.ROUTER) as replay,
    ):
        publisher.bind(f"ipc://{folder}/events")
        replay.bind(f"ipc://{folder}/replay")
        follower = KvEventSubscriber(
            f"ipc://{folder}/events",
            f"ipc://{folder}/replay",
            HashTranslator(2, min_block_size=2),
            group,
            checkpoints,
        )
        task = asyncio.create_task(follower.run(lambda events: [*map(seen.put_nowait, events)]))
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
    batches = [[stored(2**63, None, [1, 2])], [stored(11, 2**63, [3, 4])], [removed(11)]]
    assert await follow(batches, lost=lost) == [
        BlocksStored(OURS[:1]),
        BlocksStored(OURS[1:]),
        BlocksRemoved(OURS[1:]),
    ]


async def test_a_gap_that_cannot_be_replayed_clears_the_rank():
    batches = [[stored(10, None, [1, 2])], [removed(10)]]
    assert await follow(batches, lost=(1,), replayable=False) == [
        BlocksStored(OURS[:1]),
        AllBlocksCleared(),
    ]


async def test_only_the_full_attention_group_counts():
    events = [stored(10, None, [1, 2]), stored(10, None, [1, 2], group=1), removed(10)]
    assert await follow([events], group=1) == [BlocksStored(OURS[:1])]


async def test_a_mamba_group_that_reports_first_gives_checkpoints():
    """Its event has the tokens of the whole range, and the hash of only the block that it keeps."""
    state = stored(11, None, [1, 2, 3, 4])
    attention = state | {"block_hashes": [10, 11], "group_idx": 1}
    batches = [[state, attention], [removed(11)]]
    assert await follow(batches, group=1, checkpoints=CheckpointTracker({0: 1})) == [
        BlocksStored(OURS),
        BlocksStored([], checkpoints=OURS[1:]),
        BlocksRemoved([], checkpoints=OURS[1:]),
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
async def test_each_engines_way_to_write_salts_adapters_and_tokens(fields, salt, adapter):
    expected = hash_blocks([1, 2], 2, root_hash(salt, adapter))
    assert await follow([[stored(10, None, [1, 2], **fields)]]) == [BlocksStored(expected)]


async def test_each_medium_is_a_tier_of_its_own():
    events = [
        stored(10, None, [1, 2]),
        stored(10, None, [], medium="CPU"),  # vLLM's connector need not repeat the tokens
        removed(10),
        stored(11, 10, [3, 4], medium="CPU_PINNED"),
        stored(11, 10, [3, 4], medium="EXTERNAL"),
        removed(10) | {"medium": "CPU"},
    ]
    assert await follow([events]) == [
        BlocksStored(OURS[:1]),
        BlocksStored(OURS[:1], "host"),
        BlocksRemoved(OURS[:1]),
        BlocksStored(OURS[1:], "host"),
        BlocksRemoved(OURS[:1], "host"),
    ]
