"""`dyn verify` on the transformers backend. No check needs sensible text, so weights are random."""

import pytest

from tests.support.tiny_models import make_tiny_model
from tests.support.verify import verify

pytestmark = pytest.mark.engine


def test_the_transformers_backend_passes_dyn_verify(tmp_path):
    # The long context keeps a response running for long enough to test an abort.
    model = make_tiny_model(
        tmp_path, vocab_size=49152, max_position_embeddings=8192, tie_word_embeddings=False
    )
    # The checks of ignore_eos and min_tokens need a model that ends its responses by itself.
    # Scaling the EOS logit makes this seeded model do so after some tens of tokens.
    model.lm_head.weight.data[model.config.eos_token_id] *= 1.5
    model.save_pretrained(tmp_path)

    results = verify(tmp_path, "transformers")
    assert results.keys() == {"pass", "skipped"}
    assert results["skipped"] == {
        *("lora", "rank_pinning", "speculation_metrics"),
        *("thinking_token_budget", "include_reasoning"),
    }
