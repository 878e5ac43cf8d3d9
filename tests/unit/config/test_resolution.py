import pytest

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from tests.support.dry_run import dry_run


def test_flags_override_the_environment_which_overrides_the_file(config):
    file = config("port: 1\nhost: filehost\ndyn-workers: 1\n")
    report = dry_run(*file, "--port", "3", DYN_HTTP_PORT="2", DYN_WORKERS="2")
    assert [report["settings"][n] for n in ("port", "dyn-workers", "host", "dyn-router")] == [
        {"value": 3, "origin": "command line"},
        {"value": 2, "origin": "DYN_WORKERS"},
        {"value": "filehost", "origin": "c.yaml:2"},
        {"value": "kv", "origin": "default"},
    ]


def test_unknown_and_empty_environment_variables_change_nothing():
    assert dry_run(DYN_PORT="tcp://x:1", DYN_WHAT="1", DYN_WORKERS="") == dry_run()


def test_the_error_names_an_invalid_environment_variable():
    with pytest.raises(ConfigError, match="DYN_WORKERS"):
        dry_run(DYN_WORKERS="many")


def test_an_empty_api_key_does_not_turn_authentication_off():
    with pytest.raises(ConfigError, match="DYN_API_KEY"):
        dry_run(DYN_API_KEY="")


@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--tensor_parallel_size", "-tp"])
def test_an_engine_flag_overrides_the_file_under_any_spelling(config, flag):
    report = dry_run("m", *config("tensor-parallel-size: 1"), flag, "2")
    assert report["engine_args"] == ["--model", "m", flag, "2"]
    assert report["engine_flags"] == [{"args": [flag, "2"], "origin": "command line"}]


def test_a_negated_flag_overrides_the_file(config):
    report = dry_run("m", *config("enforce-eager: true"), "--no-enforce-eager")
    assert report["engine_args"][2:] == ["--no-enforce-eager"]


def test_a_dotted_flag_changes_one_key_of_the_files_map(config):
    file = config("compilation-config: {mode: 1, pass_config: {a: true, b: 2}}")
    assert dry_run("m", *file, "-cc.pass_config.b=3")["engine_args"][2:] == [
        *("--compilation-config.mode", "1"),
        *("--compilation-config.pass_config.a", "true"),
        "-cc.pass_config.b=3",
    ]


def test_api_keys_come_from_a_file_too(tmp_path):
    keys = tmp_path / "keys"
    keys.write_bytes(b"\xef\xbb\xbf# team\r\n one \r\n\r\ntwo")
    args = ["--dyn-api-key-file", str(keys)]
    assert resolve_settings(args, {"DYN_API_KEY": "zero"}).http.api_keys == ("zero", "one", "two")
    keys.write_text("\n")
    with pytest.raises(ConfigError, match="has no key"):
        resolve_settings(args, {})


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 2**29), ("8G", 2**33), ("1.5 gi", 3 * 2**29), ("2GB", 2 * 10**9), ("100B", 100)],
)
def test_a_size_takes_binary_and_decimal_units(text, size):
    assert resolve_settings(["--dyn-kv-host-size", text], {}).tiers.host.bytes == size


def test_a_size_of_0_turns_a_tier_off():
    environ = {"DYN_KV_DISK_SIZE": "1G", "DYN_KV_DISK_BLOCKS": "9", "DYN_KV_DISK_DIR": "kv"}
    assert resolve_settings([], environ).tiers.host.bytes == 4 * 2**30
    assert resolve_settings(["--dyn-kv-disk-size", "0"], environ).tiers is None
