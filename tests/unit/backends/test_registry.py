"""Finding and validating backends, and the declarations in their `Backend` records."""

import pytest

from dyn_cli import api
from dyn_cli.backends import sim
from dyn_cli.backends.registry import load_backend
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.planning.interpreter import Installation
from tests.support.plugins import DATED, install_plugins


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("FUTURE", "plugin 2.0 is written for version 2 of dyn's API, and this dyn has version 1"),
        ("MISSING", "cannot be loaded: AttributeError"),
        ("FAULTY", "must be a dyn_cli.api.Backend named future"),
    ],
)
def test_an_unusable_plugin_is_rejected(tmp_path, monkeypatch, target, message):
    install_plugins(tmp_path, future=target)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=message):
        load_backend("future")


def test_two_plugins_with_the_same_name_are_rejected(tmp_path, monkeypatch):
    install_plugins(tmp_path, hello="FAULTY")  # the example backend is installed too
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match="are registered as the hello backend"):
        load_backend("hello")


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("vlm", "Did you mean vllm"),
        ("mlx-lm-server", "Choose one of vllm, sglang, trtllm, transformers, llamacpp, sim, hello"),
        ("pytorch", "pass --backend trtllm"),
    ],
)
def test_an_unknown_backend_name_gets_a_suggestion(name, fix):
    with pytest.raises(ConfigError, match=fix):
        load_backend(name)


def test_a_misspelled_feature_is_an_error():
    with pytest.raises(ValueError, match="temprature: no such feature"):
        api.Features(honoured={"temprature"})


@pytest.mark.parametrize(
    ("version", "warns"),
    [("0.1.0rc1", False), ("0.2.9+cpu", False), ("0.10.0", True), ("0.0.9", True), ("", True)],
)
def test_only_engine_versions_outside_the_tested_range_get_a_warning(version, warns):
    assert bool(Installation(DATED, version, []).warnings) == warns


def test_a_backend_without_a_tested_range_gets_no_warning():
    assert Installation(sim.BACKEND, None, []).warnings == []
