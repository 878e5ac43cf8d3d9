"""From TensorRT-LLM's one result, which grows in place, to the news of each step."""

from typing import Any

from dyn_cli.backends.common.sampling import convert_logprobs
from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import EngineOutput, Logprob, Request, Speculation


def new_output(request: Request, result: Any, sent: int) -> EngineOutput:
    """What follows the first `sent` tokens."""
    (output,) = result.outputs
    if output.finish_reason not in (None, "stop", "length"):
        raise EngineError(f"TensorRT-LLM ended the request: {output.finish_reason}.")
    token_ids, sampling = output.token_ids[sent:], request.sampling
    logprobs = None
    if sampling.logprobs is not None:
        logprobs = list(map(convert_logprobs, token_ids, (output.logprobs or ())[sent:]))
    wants_prompt = sampling.prompt_logprobs is not None and not sent
    return EngineOutput(
        token_ids,
        output.finish_reason,
        min(getattr(result, "cached_tokens", 0) or 0, len(request.token_ids)),
        logprobs,
        _prompt_logprobs(request, output) if wants_prompt else None,
        _speculation(result),
    )


def _prompt_logprobs(request: Request, output: Any) -> list[Logprob]:
    """The engine's start at the prompt's second token, and end with the answer's first."""
    return list(map(convert_logprobs, request.token_ids[1:], output.prompt_logprobs or ()))


def _speculation(result: Any) -> Speculation | None:
    """The engine counts by position in the draft, and every draft has a first position."""
    by_position = getattr(result, "per_pos_drafted", None)
    if not (by_position and by_position[0]):
        return None
    totals = getattr(result, "spec_dec_totals", None)
    accepted, drafted = totals or (sum(result.per_pos_accepted), sum(by_position))
    return Speculation(by_position[0], drafted, accepted)
