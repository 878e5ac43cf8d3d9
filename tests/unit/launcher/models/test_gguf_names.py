"""Choosing the files of a Hub repository that `org/repo:TAG` names."""

import pytest

from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.models.gguf_names import choose_gguf_files, is_gguf_model, parse_hub_gguf

SPLIT = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
FILES = [
    *("README.md", "m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m.IQ4_XS.gguf", "m-f16.gguf", "m-bf16.gguf"),
    *("mmproj-m-f16.gguf", "m-Q2_K.gguf", "m-UD-Q2_K.gguf", *SPLIT),
]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("iq4_xs", ["m.IQ4_XS.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("Q8_0", SPLIT),
        ("UD-Q2_K", ["m-UD-Q2_K.gguf"]),
        ("m-Q2_K.gguf", ["m-Q2_K.gguf"]),
    ],
)
def test_a_tag_is_a_quantization_or_a_file_name(tag, expected):
    assert choose_gguf_files("o/r", tag, FILES) == expected


@pytest.mark.parametrize(
    ("tag", "files", "message"),
    [
        ("Q4_K", FILES, "one of BF16, F16, IQ4_XS, Q2_K, Q4_K_M, Q4_K_S, Q8_0, and write it as"),
        ("Q2_K", FILES, "Pass one of o/r:m-Q2_K.gguf, o/r:m-UD-Q2_K.gguf"),
        ("Q2_K", ["config.json"], "has no GGUF files. Remove `:Q2_K`"),
    ],
)
def test_a_tag_that_names_no_single_model_is_rejected_with_the_choices(tag, files, message):
    with pytest.raises(ConfigError, match=message):
        choose_gguf_files("o/r", tag, files)


def test_a_local_directory_is_never_a_gguf_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_hub_gguf("o/r:Q8_0") == parse_hub_gguf("hf.co/o/r:Q8_0") == ("o/r", "Q8_0")
    for name in ("o/r:Q8_0", "m.GGUF"):
        assert is_gguf_model(name)
        (tmp_path / name).mkdir(parents=True)
        assert not is_gguf_model(name)
