"""`dyn verify` on the transformers backend."""

import pytest

from tests.support.models import model_dir
from tests.support.verify import verify

pytestmark = pytest.mark.engine


def test_the_transformers_backend_passes_dyn_verify():
    # Random weights never end a response, so they would skip the ignore_eos and min_tokens checks.
    results = verify(model_dir(weights=True), "transformers")
    assert results.keys() == {"pass", "skipped"}
    assert results["skipped"] == {"lora", "rank_pinning", "speculation_metrics"}
