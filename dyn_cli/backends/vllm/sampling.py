"""From dyn's sampling to vLLM's."""

from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams

from dyn_cli.backends.sampling import renamed
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.request import Sampling

_NAMES = {"priority": None}  # the others have vLLM's names
# vLLM's sampler has a buffer of this size, and a request that overflows it kills the engine.
_MAX_BIASES = 1024


def sampling_params(sampling: Sampling) -> Any:
    if len(sampling.logit_bias) > _MAX_BIASES:
        raise InvalidRequest(
            f"The vllm backend takes up to {_MAX_BIASES} tokens in logit_bias.", "logit_bias"
        )
    fields = renamed(sampling, _NAMES)
    fields["stop_token_ids"] = list(sampling.stop_token_ids)
    fields["logit_bias"] = sampling.logit_bias or None
    return SamplingParams(**fields, detokenize=False, output_kind=RequestOutputKind.DELTA)
