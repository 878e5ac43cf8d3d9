"""Readies an engine's logprobs for the frontend, which has no cheap way to spell tokens."""

from collections.abc import Sequence

from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import EngineOutput, Logprob, Request
from dyn_cli.link.messages import Scores
from dyn_cli.processing.spelling import Speller

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in, since JSON has no infinity


def scores_of(
    request: Request, output: EngineOutput, used: int, spell: Speller, *, first: bool
) -> Scores:
    """For the first `used` tokens of the output."""
    sampling = request.sampling
    tokens = _fitted(output.logprobs, len(output.token_ids), sampling.logprobs)[:used]
    wanted = sampling.prompt_logprobs if first else None
    prompt = _fitted(output.prompt_logprobs, len(request.token_ids) - 1, wanted)
    named = {n for entry in (*tokens, *prompt) for n in (entry.token_id, *dict(entry.top))}
    named.update(request.token_ids[:1] if wanted is not None else ())
    return Scores(tokens, prompt, {n: spell(n) for n in named})


def _fitted(given: Sequence[Logprob] | None, count: int, alternatives: int | None) -> list[Logprob]:
    if alternatives is None:
        return []
    if len(given := given or ()) != count:
        raise EngineError(f"The engine gave {len(given)} logprobs for {count} tokens.")
    return [
        Logprob(
            entry.token_id,
            max(_IMPOSSIBLE, entry.logprob),
            [(n, max(_IMPOSSIBLE, value)) for n, value in entry.top[:alternatives]],
        )
        for entry in given
    ]
