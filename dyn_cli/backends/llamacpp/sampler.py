"""Samples one sequence's next token with numpy, applying each setting in vLLM's order."""

import numpy as np
from numpy.typing import NDArray

from dyn_cli.backends.batching.sampling_runner import (
    MIN_TEMPERATURE,
    NO_TOKEN_LEFT,
    draw_uniform,
    list_bad_word_endings,
)
from dyn_cli.backends.batching.scheduler import ScheduledSequence
from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import Logprob, Sampling

LogitsRow = NDArray[np.float32]

_GROUP_SIZE = 256


def sample(logits: LogitsRow, seq: ScheduledSequence) -> int:
    """Return the sequence's next token. Changes `logits` in place."""
    sampling = seq.request.sampling
    _apply_bias_and_penalties(logits, seq)
    if sampling.allowed_token_ids or sampling.bad_words:
        _mask_banned_tokens(logits, seq)
    best = int(logits.argmax())
    if sampling.temperature < MIN_TEMPERATURE or not np.isfinite(logits[best]):
        return best
    logits -= logits[best]
    logits /= sampling.temperature
    weights, token_ids = _filter_candidates(np.exp(logits, out=logits), sampling)
    index = _pick_index(weights, draw_uniform(seq))
    return index if token_ids is None else int(token_ids[index])


def apply_token_mask(logits: LogitsRow, mask: bytearray) -> None:
    """Set the logit of every token whose bit in a grammar's mask is clear to minus infinity."""
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
    np.putmask(logits, bits == 0, -np.inf)


def compute_logprob(logits: LogitsRow, token_id: int, num_top: int) -> Logprob:
    """Return a token's logprob, together with those of the `num_top` most likely tokens."""
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    top_ids = _find_largest(logprobs, num_top)
    top = list(zip(top_ids.tolist(), logprobs[top_ids].tolist(), strict=True))
    return Logprob(token_id, float(logprobs[token_id]), top)


def copy_logits(logits: LogitsRow) -> LogitsRow:
    return logits.copy()


def _apply_bias_and_penalties(logits: LogitsRow, seq: ScheduledSequence) -> None:
    """Apply the settings that can change the most likely token, and so affect greedy sampling."""
    sampling, num_generated = seq.request.sampling, seq.num_generated
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    if sampling.stop_token_ids and num_generated < sampling.min_tokens:
        logits[list(sampling.stop_token_ids)] = -np.inf
    if sampling.repetition_penalty != 1:  # counts the prompt's tokens too
        penalty, seen = sampling.repetition_penalty, np.array(seq.token_ids)
        values = logits[seen]
        logits[seen] = np.where(values > 0, values / penalty, values * penalty)
    if num_generated and (sampling.presence_penalty or sampling.frequency_penalty):
        generated, counts = np.unique(seq.token_ids[-num_generated:], return_counts=True)
        logits[generated] -= sampling.frequency_penalty * counts + sampling.presence_penalty


def _mask_banned_tokens(logits: LogitsRow, seq: ScheduledSequence) -> None:
    """Apply `allowed_token_ids` and `bad_words`, and raise `EngineError` if no token is left."""
    allowed = list(seq.request.sampling.allowed_token_ids or ())
    if allowed:
        kept = logits[allowed]
        logits.fill(-np.inf)
        logits[allowed] = kept
    logits[list_bad_word_endings(seq)] = -np.inf
    if logits.max() == -np.inf:
        raise EngineError(NO_TOKEN_LEFT)


def _filter_candidates(
    weights: LogitsRow, sampling: Sampling
) -> tuple[LogitsRow, NDArray[np.intp] | None]:
    """Apply `min_p`, `top_k` and `top_p` to weights of which the largest is 1.

    Return the remaining weights with their token ids, or with None if all are still in place.
    """
    if sampling.min_p:
        weights *= weights >= sampling.min_p
    if sampling.top_k:
        token_ids = _find_largest(weights, sampling.top_k)
        total = float(weights[token_ids].sum())
    elif sampling.top_p < 1:
        # The tokens below this floor add up to less than what `top_p` drops, so they need no sort.
        total = float(weights.sum())
        token_ids = np.flatnonzero(weights >= (1 - sampling.top_p) * total / len(weights))
        token_ids = token_ids[np.argsort(-weights[token_ids])]
    else:
        return weights, None
    weights = weights[token_ids]
    if sampling.top_p < 1:
        # Drop each token whose more likely predecessors already add up to `top_p`.
        count = np.searchsorted(weights.cumsum(dtype=np.float64), sampling.top_p * total) + 1
        weights = weights[:count]
    return weights, token_ids


def _find_largest(values: LogitsRow, count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` largest values, best first. Of equals, the first wins."""
    count = min(count, len(values))
    if not count:
        return np.empty(0, np.intp)
    indices = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return indices[np.argsort(-values[indices], kind="stable")[:count]]


def _pick_index(weights: LogitsRow, fraction: float) -> int:
    """Return the index at which the running sum of `weights` passes `fraction` of their total.

    A running sum cannot use vector instructions, so this first finds the group that has the index.
    """
    starts = np.arange(0, len(weights), _GROUP_SIZE)
    group, rest = _search_running_sum(np.add.reduceat(weights, starts), fraction)
    start = group * _GROUP_SIZE
    return start + _search_running_sum(weights[start : start + _GROUP_SIZE], rest)[0]


def _search_running_sum(weights: LogitsRow, fraction: float) -> tuple[int, float]:
    """Return the entry that `fraction` of the total falls into, and how far into that entry."""
    sums = weights.cumsum(dtype=np.float64)
    # Stay below the total, where rounding could otherwise choose an entry without weight.
    target = min(fraction * sums[-1], np.nextafter(sums[-1], 0))
    index = int(np.searchsorted(sums, target, side="right"))
    before = sums[index - 1] if index else 0
    return index, float((target - before) / (sums[index] - before))
