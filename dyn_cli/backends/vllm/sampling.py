"""From dyn's sampling to vLLM's."""

from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams

from dyn_cli.backends.common.sampling import rename_sampling_fields
from dyn_cli.backends.vllm.grammars import structured_outputs
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.request import Request

_NAMES = {"priority": None}  # the others have vLLM's names
# vLLM's sampler has a buffer of this size, and a request that overflows it kills the engine.
_MAX_BIASES = 1024


def sampling_params(request: Request) -> Any:
    sampling = request.sampling
    if len(sampling.logit_bias) > _MAX_BIASES:
        raise InvalidRequest(
            f"The vllm backend takes up to {_MAX_BIASES} tokens in logit_bias.", "logit_bias"
        )
    fields = rename_sampling_fields(sampling, _NAMES)
    fields["stop_token_ids"] = list(sampling.stop_token_ids)
    fields["logit_bias"] = sampling.logit_bias or None
    if request.grammar:
        fields["structured_outputs"] = structured_outputs(request.grammar, sampling.stop_token_ids)
    return SamplingParams(**fields, detokenize=False, output_kind=RequestOutputKind.DELTA)
