import pytest

from tests.support.models import model_dir
from tests.support.verify import verify


@pytest.mark.engine
def test_the_transformers_backend_passes_dyn_verify():
    results = verify(model_dir(weights=True), "transformers")
    assert (results.keys(), results["skipped"]) == (
        {"pass", "skipped"},
        {"lora", "rank_pinning", "speculation_metrics"},
    )
