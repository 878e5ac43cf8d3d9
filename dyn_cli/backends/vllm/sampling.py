"""From dyn's sampling to vLLM's."""

from collections.abc import Iterable
from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams

from dyn_cli.backends.sampling import renamed
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.request import Sampling

_NAMES = {"priority": None}  # the others have vLLM's names
# vLLM's sampler has buffers of these sizes, and a request that overflows one kills the engine.
_MAX_BIASES = 1024
_MAX_MASKED_STOPS = 128


def sampling_params(sampling: Sampling, eos_token_ids: Iterable[int]) -> Any:
    if len(sampling.logit_bias) > _MAX_BIASES:
        raise InvalidRequest(f"On vLLM, logit_bias takes up to {_MAX_BIASES} tokens.", "logit_bias")
    if sampling.min_tokens and len({*sampling.stop_token_ids, *eos_token_ids}) > _MAX_MASKED_STOPS:
        raise InvalidRequest(
            f"On vLLM, min_tokens works with up to {_MAX_MASKED_STOPS} stop tokens, the model's "
            "own included.",
            "stop_token_ids",
        )
    fields = renamed(sampling, _NAMES)
    fields["stop_token_ids"] = list(sampling.stop_token_ids)
    fields["logit_bias"] = sampling.logit_bias or None
    return SamplingParams(**fields, detokenize=False, output_kind=RequestOutputKind.DELTA)
