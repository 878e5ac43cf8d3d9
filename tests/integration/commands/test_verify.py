import json

import pytest

from tests.support.models import model_dir
from tests.support.plugins import install
from tests.support.server import run_dyn

pytestmark = pytest.mark.slow

QUICK_SIM = ("--step-ms", 1, "--max-model-len", 16384)


def verify(model, backend, *flags, env=None):
    """The checks' names by their result."""
    result = run_dyn("verify", model, "--backend", backend, "--json", *flags, env=env)
    report, by_result = json.loads(result.stdout), {}
    for check in report["checks"]:
        by_result.setdefault(check["result"], set()).add(check["check"])
    assert (result.returncode, report["passed"]) == (
        (1, False) if "FAIL" in by_result else (0, True)
    )
    return by_result


def test_sim_passes_behind_an_api_key(model):
    results = verify(model, "sim", *QUICK_SIM, "--dyn-workers", 2, "-dp", 2, "--api-key", "k")
    assert results.keys() == {"pass", "inert", "skipped"}
    assert results["skipped"] == {"lora", "speculation_metrics"}


def test_tight_limits_are_no_failure(model):
    cap = ("--override-generation-config", '{"max_new_tokens": 20}')
    assert "FAIL" not in verify(model, "sim", "--step-ms", 1, "--max-model-len", 64, *cap)


def test_the_example_backend_passes_or_refuses(model):
    result = run_dyn("verify", model, "--backend", "hello")
    rows = {row[0]: row[1] for row in map(str.split, result.stdout.splitlines()) if row}
    assert (rows["streaming"], rows["abort"], rows["seed"]) == ("pass", "pass", "refused")
    assert (result.returncode, "FAIL" in result.stdout) == (0, False)


@pytest.mark.engine
def test_transformers_passes():
    results = verify(model_dir(weights=True), "transformers")
    assert (results.keys(), results["skipped"]) == (
        {"pass", "skipped"},
        {"lora", "rank_pinning", "speculation_metrics"},
    )


@pytest.mark.parametrize(
    ("faults", "caught_by"),
    [
        ("own_default drops_fields", {"max_tokens", "min_tokens", "logprobs", "prompt_logprobs"}),
        ("any_rank no_salt no_abort", {"rank_pinning", "cache_salt", "abort"}),
        ("no_events hangs", {"cache_events", "cache_salt", "rank_pinning", "clean_exit"}),
        ("dies", {"streaming", "clean_exit"}),
    ],
)
def test_a_broken_backend_fails_just_the_checks_of_its_faults(model, tmp_path, faults, caught_by):
    env = install(tmp_path, faulty="FAULTY") | {"FAULTS": faults}
    assert verify(model, "faulty", *QUICK_SIM, "-dp", 2, env=env)["FAIL"] == caught_by


@pytest.mark.parametrize(
    ("fault", "caught_by"), [("random", "determinism"), ("cumulative", "usage")]
)
def test_wrong_tokens_are_caught(model, tmp_path, fault, caught_by):
    env = install(tmp_path, faulty="FAULTY") | {"FAULTS": fault}
    assert caught_by in verify(model, "faulty", *QUICK_SIM, env=env)["FAIL"]


def test_a_field_that_is_claimed_and_has_no_effect_is_caught(model, tmp_path):
    failed = verify(model, "boastful", *QUICK_SIM, env=install(tmp_path, boastful="BOASTFUL"))[
        "FAIL"
    ]
    penalties = {f"{kind}_penalty" for kind in ("presence", "frequency", "repetition")}
    assert failed == {"temperature", "seed", "logit_bias", *penalties}


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--port", 1], "no meaning for dyn verify"), (["--step-mss", 1], "Did you mean --step-ms?")],
)
def test_bad_settings(model, flags, message):
    result = run_dyn("verify", model, "--backend", "sim", *flags)
    assert (result.returncode, message in result.stderr) == (2, True)
