"""Which changes to a model make its blocks on disk unusable, shown on the transformers backend."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.engines import TRANSFORMERS
from tests.support.server import wait_until
from tests.support.tiers import complete_greedily, disk_flags
from tests.support.tiny_models import make_tiny_model

pytestmark = pytest.mark.slow


def test_blocks_survive_moving_the_model_but_not_other_weights_or_another_dtype(tmp_path):
    def count_cached_tokens(model, *flags):
        flags = (*flags, *disk_flags(tmp_path))
        with TRANSFORMERS.serve(model, "--served-model-name", "same", *flags) as server:
            _, cached_tokens = complete_greedily(server, list(range(3, 36)))
            wait_until(lambda: server.total("disk_blocks") == 2)
            return cached_tokens

    model = tmp_path / "model"
    make_tiny_model(model)
    assert count_cached_tokens(model) == 0
    assert count_cached_tokens(model, "--dtype", "bfloat16") == 0
    model = shutil.move(model, tmp_path / "moved")
    assert count_cached_tokens(model, "--num-blocks", 9) == 32
    weights = {name: t * 2 for name, t in load_file(model / "model.safetensors").items()}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert count_cached_tokens(model) == 0
