"""The vLLM adapter against vLLM's own parsers and records, without a running engine."""

import subprocess

import msgspec
import pytest
from msgspec.structs import replace

from dyn_cli.backends.vllm.flags import ALIASES, SERVER_FLAGS
from dyn_cli.config.options import is_dyn_option
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from tests.support.chats import TOOL_TEMPLATE, WEATHER
from tests.support.engines import PREVIOUS_VLLM, ROOT, VLLM
from tests.support.models import model_dir, read_card
from tests.support.server import environment
from tests.support.tiny_models import make_layout

pytestmark = pytest.mark.engine

PLUGIN = str(ROOT / "tests/support/vllm_parser_plugin.py")


def test_the_engines_environment_lacks_dyn():
    command = [VLLM.python, "-P", "-c", "import dyn_cli"]
    result = subprocess.run(command, env=environment(PYTHONPATH=None), capture_output=True)
    assert b"No module named 'dyn_cli'" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-modle-len", "8"], "Did you mean --max-model-len?"),
        (["--lora-modules", "a=b"], "needs --enable-lora"),
        (["--served-model-name", "a", "--enable-lora", "--lora-modules", "a=b"], "named a"),
        (["--", "--tokenizer", "other"], "dyn must see --tokenizer too"),
        (["--no-disable-log-stats", "--max-model-len", "99999"], "max_position_embeddings=8192"),
    ],
)
def test_bad_flags_fail_before_weights_load(flags, message):
    result = VLLM.run_dyn("serve", model_dir(weights=True), "--port", 0, *flags)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
    assert "loading weights" not in result.stderr


def test_kv_offload_for_a_mamba_model_fails_before_weights_load(tmp_path):
    make_layout(tmp_path, "full and mamba")
    result = VLLM.run_dyn("serve", tmp_path, "--port", 0, "--dyn-kv-host-size", "8MiB")
    assert result.returncode == 2
    assert "--kv-offloading-size" in result.stderr.splitlines()[-1]
    assert "loading weights" not in result.stderr


@pytest.fixture(scope="module")
def vllm_flags():
    return VLLM.call("list_flags")


def get_long_name(spellings):
    return next(flag[2:] for flag in spellings if flag.startswith("--"))


def test_dyn_has_a_rule_for_every_flag_of_the_api_server(vllm_flags):
    serve, engine = (set(map(get_long_name, vllm_flags[name])) for name in ("serve", "engine"))
    without_rule = {flag for flag in serve - engine - set(SERVER_FLAGS) if not is_dyn_option(flag)}
    assert without_rule == {"lora-modules"}  # the adapter adds this one to the engine's parser
    assert set(SERVER_FLAGS) <= serve


def test_dyn_knows_every_short_flag(vllm_flags):
    shorts = {
        flag[1:]: get_long_name(spellings)
        for spellings in vllm_flags["serve"]
        for flag in spellings
        if not flag.startswith("--")
    }
    assert {short: long for short, long in shorts.items() if not is_dyn_option(short)} == ALIASES


@pytest.mark.parametrize(
    ("flags", "devices", "fraction"),
    [("", [], 1), ("--device-ids 2,0 --gpu-memory-utilization 0.4", [2, 0], 0.4)],
)
def test_the_probe_reports_the_chosen_gpus_and_their_memory(flags, devices, fraction):
    probe = VLLM.call("probe", flags.split(), 4)
    assert (probe["devices"], probe["gpu_memory_fraction"]) == (devices, fraction)


def parse_with_plugins(model, plugins, text):
    card = read_card(model, chat_template=TOOL_TEMPLATE)
    card = replace(
        card, tool_parser="in_brackets", reasoning_parser="until_filename", parser_plugins=plugins
    )
    token_ids = load_tokenizer(card).encode(text).ids
    return VLLM.call("parse_output", msgspec.to_builtins(card), [WEATHER], token_ids)


def test_one_plugin_can_provide_both_parsers(model):
    plugins = {"--tool-parser-plugin": PLUGIN, "--reasoning-parser-plugin": PLUGIN}
    text = 'Hmm<filename>[[{"name": "get_weather", "arguments": {"city": "Oslo"}}]]'
    assert parse_with_plugins(model, plugins, text) == ["Hmm", [["get_weather", {"city": "Oslo"}]]]


def test_a_parser_plugin_that_fails_to_import_is_an_error(model, tmp_path):
    plugin = tmp_path / "broken.py"
    plugin.write_text("import no_such_module")
    error = parse_with_plugins(model, {"--tool-parser-plugin": str(plugin)}, "")
    assert error.startswith("--tool-parser-plugin: importing")
    assert "No module named 'no_such_module'" in error


def test_speculative_decoding_counts_are_read_from_vllms_records():
    # vLLM cannot run speculative decoding on a CPU without Triton, so the test fills in records.
    for_rank, for_request = VLLM.call("count_speculation", 3, [3, 0, 2])
    assert for_rank == for_request == {"drafts": 3, "drafted_tokens": 9, "accepted_tokens": 5}


@pytest.mark.parametrize("engine", [VLLM, PREVIOUS_VLLM], ids=str)
def test_prefills_are_batched_only_with_decode_graphs_and_without_a_users_policy(engine):
    modes = engine.call("list_prefill_batching_modes", [])
    assert modes == ["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY"]
    assert engine.call("list_prefill_batching_modes", ["--prefill_schedule_interval=1"]) == []
