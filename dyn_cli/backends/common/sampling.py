"""From dyn's sampling to an engine's, by the engine's table; and logprobs on their way back."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import msgspec

from dyn_cli.core.request import Logprob, Sampling


def rename_sampling_fields(sampling: Sampling, names: Mapping[str, str | None]) -> dict[str, Any]:
    """Every field under the engine's name, so that none of the engine's defaults leaks through.

    None leaves a field to the caller. One that the table does not list keeps its name, so an
    engine that lacks it fails and never drops it.
    """
    fields = msgspec.structs.asdict(sampling).items()
    return {theirs: value for ours, value in fields if (theirs := names.get(ours, ours))}


def convert_logprobs(token_id: int, entries: Mapping[int, Any]) -> Logprob:
    """From vLLM's form, which TensorRT-LLM shares: the token and the likeliest ones, by id."""
    values = ((n, entry.logprob) for n, entry in entries.items())
    return Logprob(
        token_id, entries[token_id].logprob, sorted(values, key=itemgetter(1), reverse=True)
    )
