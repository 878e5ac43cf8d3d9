import json

import httpx
import pytest

from tests.support.cli import invoke_dyn
from tests.support.server import run_dyn

pytestmark = pytest.mark.slow


def test_valid_settings_have_no_problem(model):
    result = run_dyn("doctor", model, "--backend", "sim", "--port", 0)
    assert result.returncode == 0
    assert result.stdout.rstrip().endswith("The sim backend accepts these arguments.")


def test_each_problem_comes_with_its_fix(sim, model):
    busy_port = httpx.URL(sim.url).port
    result = invoke_dyn("doctor", model, "--backend", "vllm", "--port", busy_port, "--json")
    checks = json.loads(result.stdout)["checks"]
    problems = {c["check"]: c["detail"] for c in checks if c["result"] == "problem"}
    assert (result.returncode, list(problems)) == (1, ["port", "launch"])
    assert "--port 0" in problems["port"]
    assert "pip install" in problems["launch"]


def test_an_unknown_backend_is_a_problem():
    assert not json.loads(invoke_dyn("doctor", "--backend", "nope", "--json").stdout)["ok"]


def test_a_missing_model_is_a_problem():
    assert "problem  model" in run_dyn("doctor", "nobody/nothing", "--port", 0).stdout
