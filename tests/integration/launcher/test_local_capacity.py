"""The checks of `dyn doctor` that apply only when the workers run on this machine."""

import json

import pytest

from dyn_cli.commands.diagnostics.doctor import doctor
from tests.support.server import environment


@pytest.fixture
def run_doctor(model, capsys):
    """Return a function that runs the command, and returns its verdict and findings by check."""

    def run(*args, **env):
        is_ok = doctor(list(map(str, [model, "--port", 0, "--json", *args])), environment(**env))
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == is_ok
        return is_ok, {row["check"]: (row["result"], row["detail"]) for row in report["checks"]}

    return run


def list_problems(findings):
    return {check: detail for check, (result, detail) in findings.items() if result == "problem"}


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
