"""The identity that keeps the disk blocks of different models and settings apart."""

from types import SimpleNamespace

import pytest

from dyn_cli.backends.common.kv_offload import check_cache_identity, with_cache_identity
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig, TierCapacity


@pytest.fixture
def launch(card, tmp_path):
    offload = OffloadConfig(scratch_dir=str(tmp_path), host=TierCapacity(1), disk_dir=str(tmp_path))
    return SimpleNamespace(offload=offload, card=card, announce=print)


def test_a_file_that_a_setting_names_is_identified_by_its_contents(launch, tmp_path):
    scales = tmp_path / "scales.json"
    scales.write_text("1")
    settings = {"quantization_param_path": str(scales)}
    before = with_cache_identity(launch, "engine", settings, weights=scales)
    check_cache_identity(before)
    scales.write_text("22")
    with pytest.raises(ConfigError, match="changed while it was being loaded"):
        check_cache_identity(before)
    after = with_cache_identity(launch, "engine", settings, weights=scales)
    assert before.identity["quantization_param_path"] != after.identity["quantization_param_path"]


def test_an_adapter_that_is_not_a_local_directory_is_rejected(launch):
    with pytest.raises(ConfigError, match="odd is not a local directory"):
        with_cache_identity(launch, "engine", {}, {"odd": "someone/adapter"})
