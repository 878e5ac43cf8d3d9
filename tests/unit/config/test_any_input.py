import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dyn_cli.config.command_line import without_secrets
from dyn_cli.config.options import OPTIONS
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError

KEYS = st.sampled_from(
    [
        *OPTIONS,
        "pools",
        "pools:\n- name",
        "max-model-len",
        "a.b",
        "<<",
        "? [a]",
        "no-json",
        "*x",
        "1",
    ]
)
SYNTAX = [
    *("[", "]", "{", "}", ": ", ", ", "- ", "\n", "\n  ", "\t", "'", '"', "|", "#", "---", "<<: "),
    *("&x ", "*x", "!!int ", "!!bool ", "!!float ", "!!timestamp ", "!!binary ", "!!set ", "!x "),
    *(
        "a",
        "1",
        "~",
        "true",
        "2024-13-45",
        ".nan",
        "1e999",
        "0x",
        "=",
        r"\ud800",
        r"\0",
        "\0",
        "~x",
    ),
]
PIECES = st.lists(st.sampled_from(SYNTAX), max_size=6).map("".join)
VALUES = PIECES | PIECES.map("{{a: {}}}".format) | PIECES.map('"{}"'.format)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("config") / "any.yaml"


@settings(max_examples=600)
@given(st.lists(st.tuples(KEYS, VALUES), min_size=1, max_size=2))
def test_any_file_gives_settings_or_a_config_error(file, entries):
    file.write_text("\n".join(f"{key}: {value}" for key, value in entries))
    try:
        assert resolve_settings(["--config", str(file)], {}).pools
    except ConfigError as error:
        assert str(error)  # noqa: PT017


def test_keys_come_from_a_file_too(tmp_path):
    (keys := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# team\r\n one \r\n\r\ntwo")
    args = ["--dyn-api-key-file", str(keys)]
    assert resolve_settings(args, {"DYN_API_KEY": "zero"}).http.api_keys == ("zero", "one", "two")
    keys.write_text("\n")
    with pytest.raises(ConfigError, match="has no key"):
        resolve_settings(args, {})


def test_keys_are_taken_out_of_a_childs_arguments():
    args = ["--api_key=a", "model", "--api-key", "b", "c", "--port", "0"]
    assert without_secrets(args) == ["model", "--port", "0"]
