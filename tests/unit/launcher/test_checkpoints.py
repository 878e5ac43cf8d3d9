"""The checks that a checkpoint or an adapter must pass before an engine sees it."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.models.checkpoints import check_adapter, check_weights
from tests.support.lora import make_adapter
from tests.support.tiny_models import make_tiny_model


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    directory = tmp_path_factory.mktemp("running")
    make_tiny_model(directory)
    return directory


def drop_tensors(file, part):
    save_file({name: t for name, t in load_file(file).items() if part not in name}, file)


def change_tensors(file, change):
    save_file({name: change(name, t).contiguous() for name, t in load_file(file).items()}, file)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a directory"),
        (lambda new: (new / "model.safetensors").unlink(), "has no .safetensors files"),
        (lambda new: cut_short(new / "model.safetensors"), "it is cut short"),
        (lambda new: (new / "model.safetensors").write_bytes(b""), "not a whole safetensors file"),
        (lambda new: drop_tensors(new / "model.safetensors", "layers.1."), "lacks 9 of the"),
        (lambda new: make_tiny_model(new, intermediate_size=48), r"has the shape \[32, 48\]"),
        (lambda new: change_tensors(new / "model.safetensors", lambda _, t: t.char()), "type I8"),
        (lambda new: make_tiny_model(new, num_hidden_layers=3), "that the running model lacks"),
    ],
)
def test_a_bad_checkpoint_is_rejected(running, tmp_path, damage, message):
    new = shutil.copytree(running, tmp_path / "new")
    damage(new)
    with pytest.raises(ConfigError, match=message):
        check_weights(str(new), None, str(running))


def test_other_shards_are_accepted_and_new_contents_get_a_new_digest(running, tmp_path):
    digests = set()
    for seed in (1, 2):
        model = make_tiny_model(tmp_path / "whole", seed=seed)
        model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
        for file in (tmp_path / "sharded").iterdir():
            os.utime(file, (0, 0))
        digests.add(check_weights(str(tmp_path / "sharded"), "step-7", str(running)).digest)
    assert len(digests) == 2


def test_a_version_that_would_break_a_header_is_rejected(running):
    with pytest.raises(ConfigError, match="A weight version has"):
        check_weights(str(running), "a\r\nb", str(running))


def test_an_adapter_is_copied_and_identified_by_its_contents(running, tmp_path):
    path, copies = tmp_path / "adapter", tmp_path / "copies"
    first, second, again = (
        check_adapter(str(make_adapter(path, running, seed)), str(running), copies)
        for seed in (0, 1, 0)
    )
    assert first == again != second
    assert len(list(copies.glob("*/adapter_model.safetensors"))) == 2


def test_a_bad_adapter_is_rejected(running, tmp_path):
    make_tiny_model(tmp_path / "wider", hidden_size=48)
    foreign = make_adapter(tmp_path / "foreign", tmp_path / "wider")
    halved = make_adapter(tmp_path / "halved", running)
    drop_tensors(halved / "adapter_model.safetensors", "lora_B")
    uneven, scalar = (make_adapter(tmp_path / name, running) for name in ("uneven", "scalar"))
    change_tensors(uneven / "adapter_model.safetensors", lambda n, t: t[:4] if "_A" in n else t)
    change_tensors(scalar / "adapter_model.safetensors", lambda _, t: t.sum())
    for path, message in (
        (uneven, "differ in rank"),
        (scalar, "Pass a whole adapter"),
        (foreign, "trained for another model"),
        (halved, "Pass a whole adapter"),
        (running, "adapter_config.json cannot be read"),
    ):
        with pytest.raises(ConfigError, match=message):
            check_adapter(str(path), str(running), None)
