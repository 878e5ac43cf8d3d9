import pytest

from dyn_cli.commands.verify import command
from dyn_cli.commands.verify.checks import caching
from tests.support.cli import invoke_dyn
from tests.support.plugins import install_plugins
from tests.support.server import run_dyn
from tests.support.verify import verify

pytestmark = pytest.mark.slow

# The long context keeps a response running for long enough to test an abort.
FAST_SIM = ("--step-ms", 1, "--max-model-len", 16384)
# xgrammar imports torch, which takes longer than all of the checks together. The conformance
# tests of the real engines check it.
NO_XGRAMMAR = ("--dyn-grammar-backend", "llguidance")


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """The environment in which both `dyn verify` and its server find the test backends."""
    env = install_plugins(tmp_path, faulty="FAULTY", boastful="BOASTFUL")
    monkeypatch.syspath_prepend(tmp_path)
    return env


def test_sim_passes_behind_an_api_key(model):
    flags = ("--dyn-workers", 2, "-dp", 2, "--api-key", "k")
    results = verify(model, "sim", *FAST_SIM, *NO_XGRAMMAR, *flags)
    assert results.keys() == {"pass", "inert", "skipped"}
    assert results["skipped"] == {
        *("lora", "speculation_metrics", "thinking_token_budget", "include_reasoning")
    }


def test_a_short_context_and_a_token_cap_fail_no_check(model):
    cap = ("--override-generation-config", '{"max_new_tokens": 20}')
    assert "FAIL" not in verify(
        model, "sim", "--step-ms", 1, "--max-model-len", 64, *cap, *NO_XGRAMMAR
    )


def test_the_example_backend_passes_each_check_or_rejects_its_field(model):
    result = run_dyn("verify", model, "--backend", "hello")
    rows = {row[0]: row[1] for row in map(str.split, result.stdout.splitlines()) if row}
    assert (rows["streaming"], rows["abort"], rows["seed"]) == ("pass", "pass", "refused")
    assert (result.returncode, "FAIL" in result.stdout) == (0, False)


@pytest.mark.parametrize(
    ("faults", "caught_by"),
    [
        ("own_default drops_fields", {"max_tokens", "min_tokens", "logprobs", "prompt_logprobs"}),
        ("any_rank no_salt no_abort", {"rank_pinning", "cache_salt", "abort"}),
        ("no_events hangs", {"cache_events", "cache_salt", "rank_pinning", "clean_exit"}),
        ("dies", {"streaming", "clean_exit"}),
    ],
)
def test_a_broken_backend_fails_just_the_checks_of_its_faults(
    model, plugins, monkeypatch, faults, caught_by
):
    monkeypatch.setattr(caching, "CACHE_EVENT_TIMEOUT_S", 2)  # each failing check waits this long
    env = plugins | {"FAULTS": faults}
    assert (
        verify(
            model, "faulty", *FAST_SIM, *NO_XGRAMMAR, "-dp", 2, "--dyn-drain-timeout", 0, env=env
        )["FAIL"]
        == caught_by
    )


@pytest.mark.parametrize(
    ("fault", "caught_by"), [("random", "determinism"), ("cumulative", "usage")]
)
def test_wrong_tokens_are_caught(model, plugins, monkeypatch, fault, caught_by):
    monkeypatch.setattr(command, "list_checks", lambda engine: [caught_by])
    env = plugins | {"FAULTS": fault}
    assert caught_by in verify(model, "faulty", *FAST_SIM, env=env)["FAIL"]


def test_a_field_that_is_claimed_and_has_no_effect_is_caught(model, plugins):
    failed = verify(model, "boastful", *FAST_SIM, *NO_XGRAMMAR, env=plugins)["FAIL"]
    penalties = {f"{kind}_penalty" for kind in ("presence", "frequency", "repetition")}
    assert failed == {"temperature", "seed", "logit_bias", *penalties}


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--port", 1], "no meaning for dyn verify"), (["--step-mss", 1], "Did you mean --step-ms?")],
)
def test_invalid_settings_are_rejected(model, flags, message):
    result = invoke_dyn("verify", model, "--backend", "sim", *flags)
    assert (result.returncode, message in result.stderr) == (2, True)
