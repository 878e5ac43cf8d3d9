"""The numpy sampler, compared with the transformers backend's on the same logits and seeds."""

import numpy as np
import pytest
import torch

from dyn_cli.backends.batching.scheduler import ScheduledSequence
from dyn_cli.backends.llamacpp import sampler
from dyn_cli.backends.transformers import sampler as reference
from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import Request, Sampling

VOCAB_SIZE = 1003  # several of the sampler's groups, and not a whole number of mask bytes


def draw_logits(seed):
    logits = np.random.default_rng(seed).normal(0, 2, VOCAB_SIZE).astype(np.float32)
    logits[:8] += 5  # so that the penalties below hit likely tokens
    return logits


def make_sequence(bad_words_token_ids=(), **sampling):
    sampling = Sampling(max_tokens=9, **sampling)
    request = Request(
        id="r", token_ids=[0, 1], sampling=sampling, bad_words_token_ids=bad_words_token_ids
    )
    return ScheduledSequence(request, [0, 1, 2, 2, 3])


@pytest.mark.parametrize("temperature", [0, 0.7, 1.5])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 5},
        {"top_k": 5000},
        {"top_p": 0.8},
        {"top_p": 1e-9},
        {"min_p": 0.1},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
        {"repetition_penalty": 1.8},
        {"presence_penalty": 1, "frequency_penalty": 1},
        {"logit_bias": {900: 8, 2: -100}},
        {"min_tokens": 4, "stop_token_ids": (0, 4)},
        {"allowed_token_ids": (7, 300, 1002)},
        {"bad_words": ("a", "b"), "bad_words_token_ids": [[3, 4], [5], [1, 6]]},
    ],
    ids=str,
)
def test_each_setting_picks_the_same_tokens_as_with_torch(settings, temperature):
    for seed in range(40):
        seq = make_sequence(seed=seed, temperature=temperature, **settings)
        expected = reference.sample(torch.from_numpy(draw_logits(seed)), seq)
        assert sampler.sample(draw_logits(seed), seq) == expected


def test_a_grammars_mask_leaves_only_its_tokens():
    logits, mask = draw_logits(0), bytearray(128)
    for token_id in (0, 9, 1002):
        mask[token_id // 8] |= 1 << token_id % 8
    sampler.apply_token_mask(logits, mask)
    assert np.flatnonzero(logits > -np.inf).tolist() == [0, 9, 1002]


@pytest.mark.parametrize("num_top", [0, 3])
def test_logprobs_equal_torchs(num_top):
    ours = sampler.compute_logprob(draw_logits(0), 17, num_top)
    theirs = reference.compute_logprob(torch.from_numpy(draw_logits(0)), 17, num_top)
    assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
    assert list(dict(ours.top)) == list(dict(theirs.top))
    assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-5)


def test_banning_every_token_fails_the_sequence():
    seq = make_sequence([[7]], bad_words=("a",), allowed_token_ids=(7,))
    with pytest.raises(EngineError, match="leave no token"):
        sampler.sample(draw_logits(0), seq)
