"""`dyn verify` on the llamacpp backend. No check needs sensible text, so weights are random."""

import pytest

from tests.support.gguf_models import convert_to_gguf
from tests.support.tiny_models import make_tiny_model
from tests.support.verify import verify

pytestmark = pytest.mark.engine


def test_the_llamacpp_backend_passes_dyn_verify(tmp_path):
    # The long context keeps a response running for long enough to test an abort.
    model = make_tiny_model(
        tmp_path, vocab_size=49152, max_position_embeddings=8192, tie_word_embeddings=False
    )
    model.lm_head.weight.data[model.config.eos_token_id] *= 1.5  # so that responses end
    model.save_pretrained(tmp_path)

    results = verify(convert_to_gguf(tmp_path, tmp_path / "m.gguf"), "llamacpp", "--threads", 1)
    assert results.keys() == {"pass", "skipped"}
    assert results["skipped"] == {
        *("lora", "rank_pinning", "speculation_metrics"),
        *("thinking_token_budget", "include_reasoning"),
    }
