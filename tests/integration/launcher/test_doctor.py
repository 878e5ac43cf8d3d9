"""`dyn doctor` on one machine. tests/cluster/test_ray.py runs it against a Ray cluster."""

import json
import socket

import pytest

from dyn_cli.commands.diagnostics.doctor import doctor
from tests.support.cli import invoke_dyn
from tests.support.server import environment


@pytest.fixture
def run_doctor(model, capsys):
    """Return a function that runs the command, and returns its verdict and findings by check."""

    def run(*args, model=model, **env):
        is_ok = doctor(list(map(str, [model, "--port", 0, "--json", *args])), environment(**env))
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == is_ok
        return is_ok, {row["check"]: (row["result"], row["detail"]) for row in report["checks"]}

    return run


def list_problems(findings):
    return {check: detail for check, (result, detail) in findings.items() if result == "problem"}


def test_a_launch_that_would_work_has_no_problem(model, capsys):
    assert doctor([str(model), "--backend", "sim", "--port", "0"], environment())
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line == "ok       launch        The sim backend accepts these arguments."


def test_each_problem_comes_with_its_fix(run_doctor):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        is_ok, findings = run_doctor("--backend", "vllm", "--port", taken.getsockname()[1])
    problems = list_problems(findings)
    assert (is_ok, list(problems)) == (False, ["port", "launch"])
    assert "--port 0" in problems["port"]
    assert "pip install" in problems["launch"]


def test_an_unknown_backend_is_a_problem(run_doctor):
    assert list(list_problems(run_doctor("--backend", "nope")[1])) == ["settings"]


def test_a_missing_model_is_a_problem(run_doctor, tmp_path):
    _, findings = run_doctor("--backend", "sim", model=tmp_path / "missing")
    assert list(list_problems(findings)) == ["model"]


def test_a_busy_gpu_is_a_warning_and_too_few_are_a_problem(run_doctor, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '0, H100, 80000, 81000, 580'; echo '1, H100, 9, 81000, 580'\n")
    tool.chmod(0o755)
    _, findings = run_doctor(
        "--backend", "sim", "-tp", 4, PATH=tmp_path, CUDA_VISIBLE_DEVICES="0,1"
    )
    assert (findings["GPU 0"][0], findings["GPU 1"][0]) == ("ok", "warning")
    assert "Too few GPUs" in list_problems(findings)["launch"]


def test_a_host_tier_beyond_the_machines_memory_is_a_problem(run_doctor):
    _, findings = run_doctor("--backend", "sim", "--dyn-kv-host-size", "100000GiB")
    assert list(list_problems(findings)) == ["KV tiers"]


@pytest.mark.parametrize(("backend", "status"), [("sim", 0), ("nope", 1)])
def test_the_exit_status_says_whether_there_is_a_problem(model, backend, status):
    assert invoke_dyn("doctor", model, "--backend", backend, "--port", 0).returncode == status
