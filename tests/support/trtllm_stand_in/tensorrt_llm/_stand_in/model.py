"""A made-up language model, and a sampler that treats its logits as the real engine does."""

import math
import random
from collections import Counter
from typing import NamedTuple

from tensorrt_llm.executor.result import Logprob

_WORDS = 40
_UNLIKELY = -20.0  # the logit of every other token


class Context(NamedTuple):
    digest: int = 0
    words_left: int | None = None
    """The tokens left until the end token, chosen when a run of the model's own words begins."""


class Model:
    def __init__(self, vocab_size, eos):
        self.vocab_size = vocab_size
        self._eos = eos
        # Some words are far commoner than others, so that outputs repeat themselves.
        words = random.Random(0).sample(range(vocab_size // 8, vocab_size // 2), _WORDS)
        self._popularity = {word: 4 - 1.2 * math.log(n) for n, word in enumerate(words, 1)}

    def extend(self, context, token_id):
        digest = hash((context.digest, token_id))
        if token_id not in self._popularity:
            return Context(digest)
        left = context.words_left
        return Context(digest, 20 + digest % 40 if left is None else left - 1)

    def logits(self, context):
        noise = random.Random(context.digest)
        logits = {word: base + noise.gauss(0, 1) for word, base in self._popularity.items()}
        has_ended = context.words_left is not None and context.words_left <= 0
        return logits | {self._eos: 20.0 if has_ended else -15.0}


def logprobs(logits, token_id, alternatives):
    """Return the logprobs of the token and of the likeliest tokens."""
    total = math.log(sum(map(math.exp, logits.values())))
    ranked = sorted(logits, key=logits.get, reverse=True)
    ranks = {n: rank for rank, n in enumerate(ranked, 1)}
    return {
        n: Logprob(logits.get(n, _UNLIKELY) - total, ranks.get(n, len(ranks) + 1))
        for n in (*ranked[:alternatives], token_id)
    }


class Sampler:
    """Samples the tokens of one request."""

    def __init__(self, params, prompt):
        self._params = params
        self._random = random.Random(params.seed or 0)  # unseeded requests all draw alike
        self._seen = set(prompt)
        self._counts = Counter(prompt[max(params.prompt_ignore_length or 0, 0) :])
        self._generated = 0
        bias = params.embedding_bias
        if bias is not None:
            bias = bias - bias[-1]  # only the differences count, and most tokens have none
        self._bias = {} if bias is None else {int(n): float(bias[n]) for n in bias.nonzero()[0]}

    def draw(self, logits):
        scores = {n: self._score(n, logits.get(n, _UNLIKELY)) for n in (*logits, *self._bias)}
        if self._generated < (self._params.min_tokens or 0):
            scores.pop(self._params.end_id, None)
        ranked = sorted(scores, key=scores.get, reverse=True)
        token_id = ranked[0] if self._params._greedy_decoding else self._sample(ranked, scores)
        self._generated += 1
        self._seen.add(token_id)
        self._counts[token_id] += 1
        return token_id

    def _score(self, token_id, logit):
        params = self._params
        logit += self._bias.get(token_id, 0)
        if token_id in self._seen:
            penalty = params.repetition_penalty or 1
            logit = logit / penalty if logit >= 0 else logit * penalty
        if count := self._counts[token_id]:
            logit -= (params.presence_penalty or 0) + count * (params.frequency_penalty or 0)
        return logit

    def _sample(self, ranked, scores):
        params, best = self._params, scores[ranked[0]]
        weights = [math.exp((scores[n] - best) / (params.temperature or 1)) for n in ranked]
        weights = [weight for weight in weights if weight >= (params.min_p or 0)]
        weights = weights[: params.top_k or None]
        wanted, kept = (params.top_p or 1) * sum(weights), 1
        while kept < len(weights) and sum(weights[:kept]) < wanted:
            kept += 1
        return self._random.choices(ranked[:kept], weights[:kept])[0]
