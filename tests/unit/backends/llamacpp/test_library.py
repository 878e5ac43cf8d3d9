"""Loading llama.cpp's library from the xllamacpp wheel."""

import platform
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest

from dyn_cli.backends.llamacpp import XLLAMACPP_VERSION, library
from dyn_cli.core.errors import ConfigError


def test_the_extra_installs_the_release_whose_structs_dyn_mirrors():
    project = tomllib.loads((Path(__file__).parents[4] / "pyproject.toml").read_text())["project"]
    assert f"xllamacpp=={XLLAMACPP_VERSION}" in project["optional-dependencies"]["llamacpp"]


def test_the_installed_build_uses_vector_instructions():
    expected = {"x86_64": {"AVX2", "FMA", "F16C"}, "aarch64": {"NEON"}}[platform.machine()]
    assert expected <= set(library.list_cpu_features())


@pytest.mark.parametrize(
    ("target", "replacement", "message"),
    [
        ("metadata.version", lambda _: "0.2.0", f"pip install xllamacpp=={XLLAMACPP_VERSION}"),
        ("ctypes.CDLL", Mock(side_effect=OSError("no libgomp.so.1")), "apt-get install libgomp1"),
    ],
)
def test_a_library_that_cannot_be_called_is_rejected(monkeypatch, target, replacement, message):
    monkeypatch.setattr(f"{library.__name__}.{target}", replacement)
    with pytest.raises(ConfigError, match=message):
        library.load_library.__wrapped__()
