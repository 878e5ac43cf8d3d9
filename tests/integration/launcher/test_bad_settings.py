import socket
import venv

import pytest

from tests.support.server import run_dyn

pytestmark = pytest.mark.slow


def refusal(*args, **options):
    """The one message of a launch that fails on its settings before any worker starts."""
    result = run_dyn("serve", "--port", 0, *args, **options)
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    assert "[worker-0]" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("dyn: error: ")
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--dyn-routre", "kv"], "Did you mean --dyn-router?"),
        (["--max-modle-len", 8], "Did you mean --max-model-len?"),
        (["--dyn-python", "/no/python"], "neither an interpreter nor a virtual environment"),
        (["--dyn-python", "/bin/false"], "does not run as Python"),
        (["--chat-template", "missing.jinja"], "cannot read missing.jinja"),
        (["--chat-template", "{% if %}"], "error on line 1"),
        (["--tool-call-parser", "hermez"], "Did you mean hermes?"),
        (["--dyn-preprocessor", "a:b", "--dyn-backend-preprocessor"], "Keep one"),
        (["--tool-call-parser", "openai"], "needs --reasoning-parser gpt-oss"),
        (["--tool-parser-plugin", "mine.py"], "Pass --backend vllm"),
        (["--hf-chat-template-name", "rag"], "Its templates are: default"),
        (["--uds", "/no/such/folder/s"], "No such file or directory"),
        (["--json"], "works only with --dry-run"),
        (["--config", "a", "--config", "b"], "given twice"),
        (["--ssl-certfile", "missing.pem"], "Cannot load the certificate"),
        (["--revision", "v2"], "is a folder, so it has no revision"),
        (["--dyn-ready-file", "/proc/ready"], "cannot write /proc/ready"),
    ],
)
def test_bad_flags(model, args, message):
    assert message in refusal(model, "--backend", "sim", *args)


def test_a_missing_engine_comes_with_its_install_command(model, tmp_path):
    venv.create(tmp_path)
    python = tmp_path / "bin/python"
    message = refusal(model, "--backend", "vllm", "--dyn-python", tmp_path)
    assert f"`uv pip install --python {python} vllm pyzmq msgspec tokenizers`" in message


def test_a_taken_port(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = refusal(model, "--backend", "sim", "--port", taken.getsockname()[1])
    assert "Address already in use" in message
    assert "--port 0" in message


def test_too_few_gpus(model):
    args = ("--backend", "transformers", "--device", "cuda", "--dyn-workers", 3)
    message = refusal(model, *args, env={"CUDA_VISIBLE_DEVICES": "4,5"})
    assert "3 needed (3 x 1 per worker), 2 visible" in message


def test_a_folder_that_is_no_model(tmp_path):
    assert "has no config.json" in refusal(tmp_path, "--backend", "sim")
    assert "is not a folder" in refusal(tmp_path / "missing", "--backend", "sim")


def test_broken_yaml(tmp_path):
    (tmp_path / "c.yaml").write_text("backend: sim\n  port: 0\n")
    assert "c.yaml:2: broken YAML" in refusal("--config", "c.yaml", cwd=tmp_path)


def test_a_users_file_is_never_replaced_by_the_ready_file(model, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("precious")
    assert "not a ready file" in refusal(model, "--backend", "sim", "--dyn-ready-file", notes)
    assert notes.read_text() == "precious"


def test_a_running_dyn_keeps_its_ready_file(model, sim):
    message = refusal(model, "--backend", "sim", "--dyn-ready-file", sim.ready_file)
    assert f"belongs to a running dyn, pid {sim.process.pid}" in message
    assert sim.ready_file.exists()
