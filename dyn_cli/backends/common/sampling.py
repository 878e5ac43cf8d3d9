"""Converts dyn's sampling parameters to an engine's, and the engine's logprobs back to dyn's."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import msgspec

from dyn_cli.core.request import Logprob, Sampling


def rename_sampling_fields(sampling: Sampling, names: Mapping[str, str | None]) -> dict[str, Any]:
    """Return every sampling field under the engine's name for it, so no engine default applies.

    `names` maps dyn's names to the engine's. A field that maps to None is left out, for the caller
    to handle. A field that is not listed keeps its name, so an engine that lacks it raises an error
    instead of ignoring it.
    """
    fields = msgspec.structs.asdict(sampling).items()
    return {engine_name: value for name, value in fields if (engine_name := names.get(name, name))}


def convert_logprobs(token_id: int, entries: Mapping[int, Any]) -> Logprob:
    """Convert one position's logprobs from the format that vLLM and TensorRT-LLM share.

    `entries` holds the token itself and the most likely tokens, keyed by token id.
    """
    top = ((top_id, entry.logprob) for top_id, entry in entries.items())
    return Logprob(
        token_id, entries[token_id].logprob, sorted(top, key=itemgetter(1), reverse=True)
    )
