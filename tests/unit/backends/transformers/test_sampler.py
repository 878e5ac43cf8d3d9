"""The transformers backend's sampler, on a vocabulary of four tokens."""

from collections import Counter

import pytest
import torch

from dyn_cli.backends.batching.scheduler import ScheduledSequence
from dyn_cli.backends.transformers.sampler import sample
from dyn_cli.core.request import Request, Sampling

PROBABILITIES = [0.1, 0.5, 0.15, 0.25]


def sample_token(prompt=(0,), generated=(), **sampling):
    request = Request(id="r", token_ids=list(prompt), sampling=Sampling(max_tokens=9, **sampling))
    return sample(
        torch.tensor(PROBABILITIES).log(), ScheduledSequence(request, [*prompt, *generated])
    )


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"top_k": 2}, [0, 0.5, 0, 0.25]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.8}, [0, 0.5, 0.15, 0.25]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.4}, [0, 0.5, 0, 0.25]),
    ],
)
def test_samples_follow_the_filtered_distribution(sampling, weights):
    counts = Counter(sample_token(seed=seed, **sampling) for seed in range(2000))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    shares = [counts[token] / 2000 for token in range(4)]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)


@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({}, 1),
        ({"logit_bias": {0: 5}}, 0),
        ({"min_tokens": 1, "stop_token_ids": (1,)}, 3),
        ({"min_tokens": 1, "stop_token_ids": (1,), "generated": [0]}, 1),
        ({"repetition_penalty": 3, "prompt": [1]}, 3),
        ({"presence_penalty": 1, "prompt": [1]}, 1),
        ({"presence_penalty": 1, "generated": [1]}, 3),
        ({"presence_penalty": 0.5, "generated": [1, 1]}, 1),
        ({"frequency_penalty": 0.5, "generated": [1, 1]}, 3),
    ],
)
def test_penalties_and_biases_change_the_greedy_token(settings, token):
    assert sample_token(temperature=0, **settings) == token
