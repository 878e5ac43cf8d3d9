"""A launch with bad settings ends with one message and status 2, before any worker starts.

tests/unit/launcher has the many individual mistakes.
"""

import pytest

from tests.support.server import run_dyn

pytestmark = pytest.mark.slow


def get_error_message(*args, **options):
    result = run_dyn("serve", "--port", 0, *args, **options)
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    assert "[worker-0]" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("dyn: error: ")
    return result.stderr.splitlines()[-1]


def test_a_mistake_in_the_config_file_is_reported_with_its_line(tmp_path):
    (tmp_path / "c.yaml").write_text("backend: sim\n  port: 0\n")
    assert "c.yaml:2: invalid YAML" in get_error_message("--config", "c.yaml", cwd=tmp_path)


def test_a_mistake_that_the_engines_parser_finds_is_reported(model):
    message = get_error_message(model, "--backend", "sim", "--max-modle-len", 8)
    assert "Did you mean --max-model-len?" in message


def test_a_running_server_keeps_its_ready_file(model, sim):
    message = get_error_message(model, "--backend", "sim", "--dyn-ready-file", sim.ready_file)
    assert f"belongs to a running dyn, pid {sim.process.pid}" in message
    assert sim.ready_file.exists()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("port: 0\nbackend: vlm", "dyn.yaml:2: --backend: 'vlm' is not a backend"),
        ("port: 0\nbackend: sim\nstep-mss: 3", "--step-mss is set at dyn.yaml:3."),
    ],
)
def test_a_bad_backend_or_engine_key_names_its_line(model, tmp_path, lines, message):
    (tmp_path / "dyn.yaml").write_text(lines)
    result = run_dyn("serve", model, "--config", "dyn.yaml", cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
