"""The `python -m benchmarks` command. These tests start no server and measure nothing."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import benchmarks
from benchmarks.__main__ import BENCHMARKS, main

ROOT = Path(benchmarks.__file__).parents[1]


def test_every_benchmark_in_the_package_is_listed(capsys):
    modules = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    listed = {benchmark.module.partition(".")[0] for benchmark in BENCHMARKS.values()}
    assert listed == modules - {"__main__", "support"}
    assert main([]) == 0
    rows = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert all([name, benchmark.summary] in rows for name, benchmark in BENCHMARKS.items())


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_benchmark_imports_and_describes_itself(name, capsys):
    with pytest.raises(SystemExit) as exited:
        main([name, "--help"])
    assert exited.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name} ")


def test_an_unknown_benchmark_is_rejected_with_the_valid_names(capsys):
    assert main(["speed"]) == 2
    assert "no benchmark named 'speed'. Use one of: agents, " in capsys.readouterr().err


def test_an_unknown_measurement_is_rejected_with_the_valid_names(capsys):
    with pytest.raises(SystemExit) as exited:
        main(["failures", "pauses"])
    assert exited.value.code == 2
    assert "'pauses' is not one of: pause, crowd" in capsys.readouterr().err


@pytest.mark.parametrize(("argv", "expected"), [(["b"], ["b"]), ([], ["a", "b"])])
def test_the_named_measurements_run_and_by_default_all(monkeypatch, argv, expected):
    ran = []
    measurements = {"a": lambda: ran.append("a"), "b": lambda: ran.append("b")}
    monkeypatch.setattr("benchmarks.overhead.MEASUREMENTS", measurements)
    assert main(["overhead", *argv]) == 0
    assert ran == expected


def test_the_gpu_benchmark_needs_no_test_dependencies():
    code = "import sys, benchmarks.__main__, benchmarks.gpu.main; sys.exit('tests' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
