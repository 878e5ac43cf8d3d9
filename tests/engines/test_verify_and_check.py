"""`dyn verify` and `dyn check` on real vLLM and SGLang."""

import json

import pytest

from tests.support.data import data_file
from tests.support.engines import SGLANG, VLLM, loopback_only
from tests.support.lora import build_lora_flags, make_adapter
from tests.support.tiny_models import make_verifiable_model

pytestmark = pytest.mark.engine

PRIORITY_FLAGS = {
    "vllm": ("--scheduling-policy", "priority"),
    "sglang": ("--enable-priority-scheduling",),
}


@pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=str)
def test_dyn_verify_passes_with_lora_and_two_ranks(engine, tmp_path):
    model = make_verifiable_model(tmp_path / "model")
    lora_flags = build_lora_flags(engine, make_adapter(tmp_path / "adapter", model))
    flags, env = [*engine.flags, *lora_flags, *PRIORITY_FLAGS[engine.name]], {}
    has_ranks = loopback_only() is not None
    if has_ranks:
        flags += ["--data-parallel-size", 2]
        env = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}  # or SGLang wants a NUMA node for each rank
    result = engine.run_dyn("verify", model, "--json", *flags, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    checks = json.loads(result.stdout)["checks"]
    skipped = [check["check"] for check in checks if check["result"] != "pass"]
    expected = ["thinking_token_budget", "include_reasoning", "speculation_metrics"]
    assert set(skipped) == {*expected, *([] if has_ranks else ["rank_pinning"])}, checks
    if not has_ranks:
        pytest.skip("all checks passed except rank_pinning, which needs a network namespace")


@pytest.mark.parametrize(
    ("engine", "differing"),
    [(VLLM, set()), (SGLANG, {"continued message"})],
    ids=["vllm", "sglang"],
)
def test_dyn_check_shows_where_an_engines_processors_differ_from_dyns(model, engine, differing):
    template = data_file("chat-templates/qwen3_5_think.jinja")
    result = engine.run_dyn("check", model, "--chat-template", template, "--json")
    cases = json.loads(result.stdout)["cases"]
    assert {case["name"] for case in cases if not case["same"]} == differing
    assert {"tool call", "earlier reasoning"} <= {case["name"] for case in cases}
    assert result.returncode == bool(differing)
