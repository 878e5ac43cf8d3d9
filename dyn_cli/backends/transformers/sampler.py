"""From one sequence's logits to its next token."""

from random import Random

import torch
from torch import Tensor

from dyn_cli.backends.batching.scheduler import ScheduledRequest
from dyn_cli.core.request import Logprob, Sampling

_GREEDY_BELOW = 1e-5
_BITS = torch.tensor([1 << n for n in range(8)], dtype=torch.uint8)


def sample(logits: Tensor, job: ScheduledRequest) -> int:
    """Changes `logits`, a float32 row. The order of the steps is vLLM's."""
    sampling = job.request.sampling
    _adjust(logits, job)
    if sampling.temperature < _GREEDY_BELOW:
        return int(logits.argmax())
    probabilities, token_ids = _candidates((logits / sampling.temperature).softmax(-1), sampling)
    # One number per seed and position, so neither the batch nor a preemption changes the draw.
    draw = Random(None if sampling.seed is None else f"{sampling.seed}/{job.generated}").random()
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    index = int(torch.searchsorted(cumulative, cumulative[-1] * draw, right=True))
    index = min(index, len(cumulative) - 1)
    return index if token_ids is None else int(token_ids[index])


def restrict(logits: Tensor, mask: bytearray) -> None:
    """Rules out the tokens whose bits are clear."""
    packed = torch.frombuffer(mask, dtype=torch.uint8).to(logits.device)
    bits = packed[:, None] & _BITS.to(logits.device)
    logits.masked_fill_(bits.flatten()[: len(logits)] == 0, -torch.inf)


def score(logits: Tensor, token_id: int, alternatives: int) -> Logprob:
    logprobs = logits.log_softmax(-1)
    values, token_ids = logprobs.topk(alternatives)
    top = list(zip(token_ids.tolist(), values.tolist(), strict=True))
    return Logprob(token_id, float(logprobs[token_id]), top)


def _adjust(logits: Tensor, job: ScheduledRequest) -> None:
    """Everything that can change which token is likeliest."""
    sampling = job.request.sampling

    def tensor(values: object) -> Tensor:
        return torch.tensor(values, device=logits.device)

    if bias := sampling.logit_bias:
        logits[tensor(list(bias))] += tensor(list(bias.values()))
    if sampling.stop_token_ids and job.generated < sampling.min_tokens:
        logits[tensor(sampling.stop_token_ids)] = -torch.inf
    if (penalty := sampling.repetition_penalty) != 1:
        seen = tensor(job.token_ids)
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if job.generated and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = torch.bincount(tensor(job.token_ids[-job.generated :]), minlength=len(logits))
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)


def _candidates(probabilities: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | None]:
    """The weights that survive the filters, with their ids unless they are still in id order."""
    if sampling.min_p:
        probabilities[probabilities < sampling.min_p * probabilities.max()] = 0
    if not sampling.top_k and sampling.top_p == 1:
        return probabilities, None
    top, token_ids = probabilities.topk(min(sampling.top_k or 2**31, len(probabilities)))
    if sampling.top_p < 1:
        top[1:][top.cumsum(-1)[:-1] >= sampling.top_p * top.sum()] = 0
    return top, token_ids
