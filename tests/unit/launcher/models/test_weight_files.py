import json

import pytest

from dyn_cli.core.backend import HUGGING_FACE_WEIGHTS, MISTRAL_WEIGHTS
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.models.weight_files import (
    choose_weight_files,
    is_cached,
    prefer_cached_format,
)

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
VLLM_PATTERNS = (MISTRAL_WEIGHTS, *HUGGING_FACE_WEIGHTS)


def write_index(directory, files, name=INDEX):
    weight_map = {f"layer.{n}": file for n, file in enumerate(files)}
    (directory / name).write_text(json.dumps({"weight_map": weight_map}))


def touch(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize(
    ("indexed", "also_wanted", "unwanted"),
    [
        ([*SHARDS, "mtp.safetensors"], [], ["pytorch_model.bin"]),
        ([*SHARDS, "experts/0.safetensors"], [], ["original/model.safetensors"]),
        (SHARDS, ["mtp.safetensors", "model_mtp.safetensors"], ["consolidated.safetensors"]),
        (SHARDS, [], ["model-00001-of-00001.safetensors", "model.safetensors"]),
        (["layers-0.safetensors", "outside.safetensors"], [], ["metal/model.bin"]),
        ([], ["model.safetensors", "mtp.safetensors"], ["consolidated.safetensors"]),
    ],
)
def test_the_index_and_the_extra_files_are_chosen(tmp_path, indexed, also_wanted, unwanted):
    write_index(tmp_path, indexed)
    names = [*indexed, *also_wanted, *unwanted, *([INDEX] if indexed else [])]
    chosen = choose_weight_files(names, HUGGING_FACE_WEIGHTS, tmp_path.joinpath)
    assert sorted(chosen) == sorted(indexed + also_wanted)


def test_a_stale_index_does_not_hide_the_real_weights(tmp_path):
    write_index(tmp_path, SHARDS)
    names = [INDEX, "model.safetensors"]
    assert choose_weight_files(names, HUGGING_FACE_WEIGHTS, tmp_path.joinpath) == names[1:]
    touch(tmp_path, "model.safetensors")
    assert is_cached(tmp_path, HUGGING_FACE_WEIGHTS)


def test_pytorch_shards_follow_their_own_index(tmp_path):
    index = "pytorch_model.bin.index.json"
    write_index(tmp_path, ["a.bin", "b/c.bin"], index)
    chosen = choose_weight_files(
        [index, "a.bin", "b/c.bin"], HUGGING_FACE_WEIGHTS, tmp_path.joinpath
    )
    assert chosen == ["a.bin", "b/c.bin"]


def test_a_broken_index_is_named(tmp_path):
    (tmp_path / INDEX).write_text("[]")
    with pytest.raises(ConfigError, match=f"{INDEX} has no valid weight_map"):
        choose_weight_files([INDEX], HUGGING_FACE_WEIGHTS, tmp_path.joinpath)


def test_vllm_gets_mistrals_format_unless_the_other_is_already_downloaded(tmp_path):
    def choose():
        names = [*SHARDS, INDEX, "consolidated.safetensors"]
        patterns = prefer_cached_format(tmp_path, VLLM_PATTERNS)
        return choose_weight_files(names, patterns, tmp_path.joinpath)

    write_index(tmp_path, SHARDS)
    assert choose() == ["consolidated.safetensors"]
    touch(tmp_path, *SHARDS)
    assert choose() == SHARDS
    assert is_cached(tmp_path, VLLM_PATTERNS)


@pytest.mark.parametrize("last", ["mtp.safetensors", "experts/0.safetensors", SHARDS[1]])
def test_a_download_is_complete_only_with_every_indexed_file(tmp_path, last):
    files = {*SHARDS, last}
    write_index(tmp_path, files)
    touch(tmp_path, *files - {last})
    assert not is_cached(tmp_path, HUGGING_FACE_WEIGHTS)
    touch(tmp_path, last)
    assert is_cached(tmp_path, HUGGING_FACE_WEIGHTS)
