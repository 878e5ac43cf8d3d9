"""Converts dyn's requests to vLLM's `SamplingParams`, and vLLM's results to dyn's outputs."""

from collections.abc import Sequence
from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from dyn_cli.backends.common.grammars import add_end_tokens
from dyn_cli.backends.common.sampling import convert_logprobs, rename_sampling_fields
from dyn_cli.core.errors import EngineError, InvalidRequest
from dyn_cli.core.grammar import Grammar
from dyn_cli.core.request import EngineOutput, Request, Speculation

# dyn's sampling fields have vLLM's names. `priority` is an argument of `generate` instead.
_RENAMED_FIELDS = {"priority": None}
# vLLM's sampler has buffers of this size, and a request that overflows one kills the engine.
_MAX_TOKENS_IN_FIELD = 1024


def build_sampling_params(request: Request) -> Any:
    sampling = request.sampling
    allowed_token_ids = list(dict.fromkeys(sampling.allowed_token_ids or ()))
    for name, token_ids in (
        ("logit_bias", sampling.logit_bias),
        ("allowed_token_ids", allowed_token_ids),
    ):
        if len(token_ids) > _MAX_TOKENS_IN_FIELD:
            raise InvalidRequest(
                f"The vllm backend supports at most {_MAX_TOKENS_IN_FIELD} tokens in {name}.", name
            )
    fields = rename_sampling_fields(sampling, _RENAMED_FIELDS)
    fields["stop_token_ids"] = list(sampling.stop_token_ids)
    fields["logit_bias"] = sampling.logit_bias or None
    fields["allowed_token_ids"] = allowed_token_ids or None
    fields["bad_words"] = list(sampling.bad_words)
    if request.grammar:
        fields["structured_outputs"] = _convert_grammar(request.grammar, sampling.stop_token_ids)
    return SamplingParams(**fields, detokenize=False, output_kind=RequestOutputKind.DELTA)


def _convert_grammar(grammar: Grammar, end_token_ids: Sequence[int]) -> Any:
    """Return `StructuredOutputsParams` that name the grammar backend that dyn chose."""
    is_xgrammar = grammar.backend == "xgrammar"
    params = StructuredOutputsParams(
        **{"structural_tag" if is_xgrammar else "grammar": add_end_tokens(grammar, end_token_ids)}
    )
    params._backend = "xgrammar" if is_xgrammar else "guidance"
    return params


def convert_output(request: Request, result: Any) -> EngineOutput:
    """Convert a `RequestOutput`, which holds only the tokens that are new since the last one."""
    (output,) = result.outputs
    if output.finish_reason not in (None, "stop", "length"):
        raise EngineError(f"vLLM ended the request with finish reason {output.finish_reason}.")
    speculation = None
    metrics = getattr(output, "spec_decode_metrics", None)
    if metrics:
        accepted = sum(length * steps for length, steps in enumerate(metrics.histogram))
        speculation = Speculation(sum(metrics.histogram), metrics.num_draft_tokens, accepted)
    prompt_logprobs = None
    if result.prompt_logprobs:  # the prompt's first token has no logprob
        prompt_logprobs = list(
            map(convert_logprobs, request.token_ids[1:], result.prompt_logprobs[1:])
        )
    return EngineOutput(
        list(output.token_ids),
        output.finish_reason,
        result.num_cached_tokens or 0,
        list(map(convert_logprobs, output.token_ids, output.logprobs or ())),
        prompt_logprobs,
        speculation,
    )
