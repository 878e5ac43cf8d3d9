import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.config.command_line import remove_secrets
from dyn_cli.config.options import OPTIONS
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.planning.pools import plan_pools
from tests.support.dry_run import dry_run, value_of


def test_engine_flags_pass_unchanged_and_in_order():
    engine_args = [
        "--max_model_len=8",
        "-tp",
        "2",
        "--seed",
        "-1",
        "--x",
        "a",
        "b",
        "--y.z_z",
        "{}",
    ]
    report = dry_run("m", *engine_args[:3], "--dyn-workers", "3", *engine_args[3:], "--port=0")
    assert report["engine_args"] == ["--model", "m", *engine_args]
    assert (value_of(report, "dyn-workers"), value_of(report, "port")) == (3, 0)
    assert len(report["workers"]) == 3


def test_everything_after_the_double_dash_is_the_engines():
    report = dry_run("m", "--", "--port", "1", "--dyn-workers", "--headless", "--")
    assert report["engine_args"][2:] == ["--port", "1", "--dyn-workers", "--headless", "--"]
    assert value_of(report, "port") == 8000


@pytest.mark.parametrize(
    "args",
    [
        ["m"],
        ["--port", "0", "m"],
        ["--trust-remote-code", "m"],
        ["--api-key=k", "m"],
        ["--model", "m"],
        ["--model_path=m"],
    ],
)
def test_the_model_can_be_a_positional_argument_or_a_flag(args):
    assert value_of(dry_run(*args), "model") == "m"


def test_options_match_only_by_their_whole_name():
    engine_args = ["--model-impl", "vllm", "--portal", "1", "--dynamic-x"]
    assert dry_run("m", *engine_args)["engine_args"][2:] == engine_args


def test_a_list_option_collects_all_of_its_values():
    report = dry_run("m", "--served-model-name", "a", "b", "--served_model_name=c")
    assert value_of(report, "served-model-name") == ["a", "b", "c"]


def test_the_engine_gets_the_flags_that_it_needs_too():
    report = dry_run("m", "--tokenizer-path", "t", "--trust-remote-code", "--host", "::1")
    assert report["engine_args"] == ["--model", "m", "--tokenizer", "t", "--trust-remote-code"]


def test_vllms_json_lists_and_dotted_flags_are_accepted():
    report = dry_run(
        *("m", "--allowed-origins", '["https://a.test"]'),
        *("--default-chat-template-kwargs.enable_thinking", "false"),
    )
    assert value_of(report, "allowed-origins") == ["https://a.test"]
    assert value_of(report, "default-chat-template-kwargs") == {"enable_thinking": False}


def test_api_keys_are_never_printed():
    assert "hunter2" not in json.dumps(dry_run("m", "--api-key", "hunter2"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--dyn-wrokers", "2"], "Did you mean --dyn-workers"),
        (["--dyn-workers", "two"], "--dyn-workers must be a whole number from 1 to 1024"),
        (["--dyn-workers", "0"], "whole number from 1"),
        (["--dyn-workers", "--port", "0"], "--dyn-workers needs a value"),
        (["--dyn-router", "fast"], "one of kv, round-robin"),
        (["--dyn-stall-timeout", "nan"], "number of seconds"),
        (["--port", "65536"], "from 0 to 65535"),
        (["--backend", "vlm"], "Did you mean vllm"),
        (["a", "b"], "both 'a' and 'b'"),
        (["--max-model-len", "8", "--port", "0", "m"], "MODEL goes before"),
        (["--served-model-name", "a", "org/model"], "Put MODEL first"),
        (["--api-key", ""], "--api-key is empty"),
        (["--ssl-keyfile", "k"], "only with --ssl-certfile"),
        (["--dyn-ray"], "needs a value"),
        (["--dyn-kv-host-size", "32"], "must be a size with its unit"),
        (["--dyn-kv-host-size=-1G"], "must be a size with its unit"),
        (["--dyn-kv-disk-size", "1G"], "Add --dyn-kv-disk-dir"),
        (["--dyn-kv-disk-dir", "kv"], "needs --dyn-kv-disk-size"),
        (["--dyn-kv-disk-dir=kv", "--dyn-kv-disk-size=1G", "--dyn-kv-host-size=0"], "be 0"),
        (["--dyn-name", "../up"], "must be a letter or digit"),
        (["-asc", "2", "--dyn-frontends", "3"], "They set the same thing"),
        (["--fingerprint-value", "a"], "work only together"),
        (["--ssl-certfile", "a", "--ssl-cert-reqs", "2"], "only with --ssl-ca-certs"),
        (["--ssl-certfile", "a", "--uds", "b"], "TLS only on a port"),
        (["--dyn-gpus", "0", "--dyn-ray", "auto"], "Ray chooses"),
        (["--reasoning-effort-map", '{"low": 1}'], "strings to strings"),
        (["--headless"], "--headless is for a follower"),
        (["-dpl", "2"], "does not support --data-parallel-size-local"),
        (["--served-model-name", "\udcff"], "UTF-8"),
    ],
)
def test_invalid_arguments_are_rejected(args, message):
    with pytest.raises(ConfigError, match=message):
        dry_run(*args)


def test_unneeded_server_flags_are_dropped_with_a_notice():
    args = ["m", "--backend", "vllm", "--nnodes", "1", "--uvicorn-log-level", "info"]
    (pool,) = plan_pools(resolve_settings(args, {}), Machine([], [0]), {})
    assert pool.user_args == []
    assert [notice.split()[0] for notice in pool.notices] == ["--uvicorn-log-level"]


WORDS = st.sampled_from([f"--{name}" for name in OPTIONS if name != "config"]) | st.text()


@given(st.lists(WORDS | st.sampled_from(["--", "1", "--x.y", "--no-json", "[1]"]), max_size=6))
def test_any_arguments_give_settings_or_a_config_error(args):
    try:
        assert resolve_settings(args, {}).pools
    except ConfigError as error:
        assert str(error)  # noqa: PT017


def test_deeply_nested_json_in_a_dotted_flag_is_taken_as_text():
    text = "[" * 100_000
    (pool,) = resolve_settings(["--default-chat-template-kwargs.a", text], {}).pools
    assert pool.template_kwargs == {"a": text}


def test_secrets_are_removed_from_a_childs_arguments():
    args = ["--api_key=a", "model", "--api-key", "b", "c", "--port", "0"]
    assert remove_secrets(args) == ["model", "--port", "0"]
