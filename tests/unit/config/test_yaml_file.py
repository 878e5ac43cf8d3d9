import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dyn_cli.config.options import OPTIONS
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from tests.support.dry_run import dry_run, value_of

PLAIN = "model: m\ndyn-workers: 2\nmax-model-len: 2048\nenforce-eager: true\n"


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-16"),
        PLAIN.replace(" ", "\xa0"),
        PLAIN.replace("-", "_"),
        PLAIN.replace(": 2\n", ': "2"\n').replace("2048", "'2048'").replace("true", '"True"'),
        PLAIN.replace("true", "yes"),
        f"---\n# café\n{PLAIN}...\n---\n",
        PLAIN + "revision:\nseed: ~\nquantization: ''\nserved-model-name: []\n",
        PLAIN.replace("max-model", "--max-model"),
        "<<: {model: m, dyn-workers: 5}\n" + PLAIN.partition("\n")[2],
    ],
)
def test_encodings_and_spellings_give_the_same_settings(config, content):
    report = dry_run(*config(content))
    assert report["engine_args"] == [
        "--model",
        "m",
        "--max-model-len",
        "2048",
        "--enforce-eager",
    ]
    assert value_of(report, "dyn-workers") == 2


def test_false_negates_a_flag_and_a_list_gives_several_values(config):
    file = config("enable-prefix-caching: false\nserved-model-name: [red, blue]\nsizes: [1, 2]")
    report = dry_run("m", *file)
    assert report["engine_args"][2:] == ["--no-enable-prefix-caching", "--sizes", "1", "2"]
    assert value_of(report, "served-model-name") == ["red", "blue"]


def test_a_map_becomes_json(config):
    report = dry_run("m", *config("hf-overrides:\n  rope: {eps: 1e-5, on: null}\n  n: é"))
    assert json.loads(report["engine_args"][3]) == {"rope": {"eps": 1e-5, "on": None}, "n": "é"}


def test_values_keep_their_spelling(config):
    report = dry_run(*config("revision: 0123456\nserved-model-name: 1.10\nx: 12e3\ny: -z"))
    assert (value_of(report, "revision"), value_of(report, "served-model-name")) == (
        "0123456",
        ["1.10"],
    )
    assert report["engine_args"][2:] == ["--x", "12e3", "--y=-z"]


def test_a_file_with_only_comments_sets_nothing(config):
    assert dry_run(*config("# later\n"))["engine_flags"] == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb: [1,\nc: 2: 3", r"c.yaml:3: invalid YAML"),
        ("a:\n\tb: 1", r"c.yaml:2: .*spaces instead of tabs"),
        ("a-b: 1\na_b: 2", r"c.yaml:2: a-b is already set at c.yaml:1"),
        ("model: a\nmodel-path: b", r"c.yaml:2: .* already set"),
        ("- a\n- b", r"c.yaml:1: expected lines of"),
        ("a: 1\n---\nb: 2", r"c.yaml:3: a second document"),
        ("port: 0\ndyn-worker: 2", r"c.yaml:2: .*Did you mean --dyn-workers"),
        ("dyn-workers: [1, 2]", r"c.yaml:1: --dyn-workers takes one value"),
        ("api-key: false", r"c.yaml:1: api-key takes KEY"),
        ("a: !!python/name:os.system ''", r"c.yaml:1: the tag"),
        ("a: &x [*x]", r"c.yaml"),
        ("max model len: 1", r"c.yaml:1: a key must be"),
        ("a: 1\n# café".encode("latin-1"), r"c.yaml:2: this is not UTF-8"),
        ("a: 1\nb: \0", r"c.yaml:2: this line has a control character"),
    ],
)
def test_errors_name_the_file_and_line(config, content, message):
    with pytest.raises(ConfigError, match=message):
        dry_run(*config(content))


def test_the_error_names_a_missing_file():
    with pytest.raises(ConfigError, match=r"cannot read nowhere\.yaml"):
        dry_run("--config", "nowhere.yaml")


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
