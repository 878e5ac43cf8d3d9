"""The records with which one worker gets a prompt's KV cache from another.

That happens in two ways. In a *split* request, a prefill worker computes the prompt and returns a
*handoff*: opaque bytes with which a decode worker fetches the KV. In a *pull*, a worker copies a
prefix from the host tier of a *peer*, another worker that has it cached.
"""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from dyn_cli.core.blocks import BlockHash

WorkerRole = Literal["both", "prefill", "decode"]
"""The phases of a request that a worker runs. Only `decode` workers get handoffs."""


class KvTransfer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The frontend's instructions about one sequence's KV. No client can set any of them."""

    prefills_only: bool = False
    """Whether to return a handoff instead of generating."""
    handoff: bytes = b""
    peer: str = ""
    """The address of the rank from which to pull the blocks that this one lacks."""
    hashes: list[BlockHash] = []
    """The hashes of the prompt's blocks, as far as any is to be pulled or handed off."""
    num_device_blocks: int = 0
    """The number of leading blocks that the receiving rank has on its device."""


class SplitFlags(Struct, frozen=True, kw_only=True):
    """What an engine's own flags say about the prefill/decode split."""

    role: WorkerRole | None = None
    """The role that the flags ask for, if they do."""
    has_own_transport: bool = False
    """Whether the engine moves the KV itself. Otherwise it goes through dyn's host tiers."""


def describe_mismatch(prefill: Mapping[str, str], decode: Mapping[str, str]) -> str | None:
    """Say how two values of `EngineInfo.handoff_format` differ, or return None if they do not."""
    for name in (*prefill, *decode):
        if prefill.get(name) != decode.get(name):
            ours, theirs = (side.get(name, "unset")[:200] for side in (prefill, decode))
            return (
                f"the roles differ in {name}, with {ours} for prefill and {theirs} for decode. "
                "Give both the same model and the same engine flags, apart from those for batch "
                "and cache sizes."
            )
    return None
