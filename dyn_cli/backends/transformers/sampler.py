"""Samples one sequence's next token from its logits, applying each setting in vLLM's order."""

import torch
from torch import Tensor

from dyn_cli.backends.batching.sampling_runner import (
    MIN_TEMPERATURE,
    NO_TOKEN_LEFT,
    draw_uniform,
    list_bad_word_endings,
)
from dyn_cli.backends.batching.scheduler import ScheduledSequence
from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import Logprob, Sampling

_BIT_VALUES = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8)


def sample(logits: Tensor, seq: ScheduledSequence) -> int:
    """Return the sequence's next token. Changes `logits`, a float32 row, in place."""
    sampling = seq.request.sampling
    _apply_bias_and_penalties(logits, seq)
    if sampling.allowed_token_ids or sampling.bad_words:
        _mask_banned_tokens(logits, seq)
    if sampling.temperature < MIN_TEMPERATURE:
        return int(logits.argmax())
    weights, token_ids = _filter_candidates((logits / sampling.temperature).softmax(-1), sampling)
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    index = int(torch.searchsorted(cumulative, cumulative[-1] * draw_uniform(seq), right=True))
    index = min(index, len(cumulative) - 1)
    return index if token_ids is None else int(token_ids[index])


def apply_token_mask(logits: Tensor, mask: bytearray) -> None:
    """Set the logit of every token whose bit in a grammar's mask is clear to minus infinity."""
    packed = torch.frombuffer(mask, dtype=torch.uint8).to(logits.device)
    bits = packed[:, None] & _BIT_VALUES.to(logits.device)
    logits.masked_fill_(bits.flatten()[: len(logits)] == 0, -torch.inf)


def compute_logprob(logits: Tensor, token_id: int, num_top: int) -> Logprob:
    """Return a token's logprob, together with those of the `num_top` most likely tokens."""
    logprobs = logits.log_softmax(-1)
    top_logprobs, top_ids = logprobs.topk(num_top)
    top = list(zip(top_ids.tolist(), top_logprobs.tolist(), strict=True))
    return Logprob(token_id, float(logprobs[token_id]), top)


def copy_logits(logits: Tensor) -> Tensor:
    return logits.clone()


def _apply_bias_and_penalties(logits: Tensor, seq: ScheduledSequence) -> None:
    """Apply the settings that can change the most likely token, and so affect greedy sampling."""
    sampling, num_generated = seq.request.sampling, seq.num_generated

    def to_tensor(values: object) -> Tensor:
        return torch.tensor(values, device=logits.device)

    if sampling.logit_bias:
        bias = sampling.logit_bias
        logits[to_tensor(list(bias))] += to_tensor(list(bias.values()))
    if sampling.stop_token_ids and num_generated < sampling.min_tokens:
        logits[to_tensor(sampling.stop_token_ids)] = -torch.inf
    if sampling.repetition_penalty != 1:  # counts the prompt's tokens too
        penalty, seen = sampling.repetition_penalty, to_tensor(seq.token_ids)
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if num_generated and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = torch.bincount(to_tensor(seq.token_ids[-num_generated:]), minlength=len(logits))
        is_present = counts > 0
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * is_present


def _mask_banned_tokens(logits: Tensor, seq: ScheduledSequence) -> None:
    """Apply `allowed_token_ids` and `bad_words`, and raise `EngineError` if no token is left."""
    request = seq.request
    if request.sampling.allowed_token_ids:
        is_banned = torch.ones_like(logits, dtype=torch.bool)
        is_banned[list(request.sampling.allowed_token_ids)] = False
        logits.masked_fill_(is_banned, -torch.inf)
    for token_id in list_bad_word_endings(seq):
        logits[token_id] = -torch.inf
    if logits.max() == -torch.inf:
        raise EngineError(NO_TOKEN_LEFT)


def _filter_candidates(probabilities: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | None]:
    """Apply `min_p`, `top_k` and `top_p`, and return unnormalized weights with their token ids.

    The ids are None if the weights are still in vocabulary order, which saves a sort.
    """
    if sampling.min_p:
        probabilities[probabilities < sampling.min_p * probabilities.max()] = 0
    if not sampling.top_k and sampling.top_p == 1:
        return probabilities, None
    vocab_size = len(probabilities)
    weights, token_ids = probabilities.topk(min(sampling.top_k or vocab_size, vocab_size))
    if sampling.top_p < 1:
        # Drop each token whose more likely predecessors already add up to `top_p`.
        weights[1:][weights.cumsum(-1)[:-1] >= sampling.top_p * weights.sum()] = 0
    return weights, token_ids
