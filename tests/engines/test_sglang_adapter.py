"""The SGLang adapter against SGLang's own argument parser and records. No engine serves here."""

import pytest

from dyn_cli.backends.sglang.flags import ALIASES, SERVER_FLAGS
from dyn_cli.config.options import is_dyn_option
from tests.support.engines import PREVIOUS_SGLANG, SGLANG
from tests.support.tiny_models import FOR_ENGINES, make_tiny_model

pytestmark = pytest.mark.engine

# These flags are in SGLang's serving group, but act below its HTTP server, and so under dyn too.
PLAIN_ENGINE_FLAGS = """tokenizer-backend detokenizer-worker-num skip-tokenizer-init stream-interval
batch-notify-size enable-dynamic-batch-tokenizer enable-tokenizer-batch-encode
dynamic-batch-tokenizer-batch-size dynamic-batch-tokenizer-batch-timeout
disable-tokenizer-batch-decode skip-server-warmup constrained-json-disable-any-whitespace
constrained-json-max-whitespace-cnt"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--context-lenght", "8"], "Did you mean --context-length?"),
        (["--encoder-only"], "does not support --encoder-only"),
        (["--nnode", "2"], "dyn must see --nnodes too"),
    ],
)
def test_bad_flags_fail_before_any_worker_starts(model, flags, message):
    result = SGLANG.run_dyn("serve", model, "--port", 0, *flags)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
    assert "[worker-0]" not in result.stderr


def test_an_error_in_the_scheduler_is_reported_as_the_cause_of_the_failed_launch(tmp_path):
    make_tiny_model(tmp_path, **FOR_ENGINES)
    flags = ("--port", 0, *SGLANG.flags, "--lora-paths", "gone=/no/such/adapter")
    result = SGLANG.run_dyn("serve", tmp_path, *flags)
    headline = next(line for line in result.stderr.splitlines() if line.startswith("dyn: error"))
    assert "/no/such/adapter" in headline


@pytest.fixture(scope="module")
def sglang_flags():
    return SGLANG.call("list_flags")


def test_dyn_has_a_rule_for_every_flag_of_the_http_server(sglang_flags):
    without_rule = {flag for flag in sglang_flags["serving"] if not is_dyn_option(flag)}
    assert without_rule - set(SERVER_FLAGS) == set(PLAIN_ENGINE_FLAGS.split())
    assert set(SERVER_FLAGS) <= {first for first, *_ in sglang_flags["spellings"]}


def test_dyn_knows_every_alias(sglang_flags):
    aliases = {
        alias: first
        for first, *others in sglang_flags["spellings"]
        for alias in others
        if not (alias.startswith("no-") or is_dyn_option(alias))
    }
    assert aliases | {"tp": "tp-size", "dp": "dp-size"} == ALIASES  # two common abbreviations


@pytest.mark.parametrize(
    ("flags", "gpus", "devices", "fraction"),
    [
        ("--tp-size 4 --dp-size 4 --enable-dp-attention", 4, [], 1),  # the spelling before 1.0
        ("--tp-size 2 --base-gpu-id 3", 2, [3, 4, 5, 6], 1),
        ("--mem-fraction-static 0.4", 1, [], None),
    ],
)
def test_the_probe_reports_the_gpus_and_their_memory(flags, gpus, devices, fraction):
    probe = PREVIOUS_SGLANG.call("probe", flags.split(), 8)
    assert (probe["gpus_per_worker"], probe["devices"]) == (gpus, devices)
    assert probe["gpu_memory_fraction"] == fraction


def test_speculative_decoding_counts_are_read_from_sglangs_record():
    # SGLang has no CPU kernels for speculative decoding here, so the test fills in its record.
    counts = SGLANG.call("count_speculation", 3, 3, 5)
    assert counts == {"drafts": 3, "drafted_tokens": 9, "accepted_tokens": 5}
