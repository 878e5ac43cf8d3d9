import contextlib
import json
import os
import pty
import subprocess
import sys
import venv

import pytest

from dyn_cli.config.options import OPTIONS
from tests.support.cli import invoke_dyn
from tests.support.engines import ROOT
from tests.support.models import MODEL
from tests.support.server import DYN, HELLO, Server, environment, run_dyn


def test_help_imports_nothing_heavy():
    code = "import sys, dyn_cli.cli.main; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {
        "torch",
        "transformers",
        "tokenizers",
        "rich",
        "uvicorn",
        "asyncio",
        "yaml",
    }


def test_the_full_help_lists_every_option():
    shown = "".join(
        invoke_dyn(role, "--help-all").stdout for role in ("serve", "frontend", "worker")
    )
    assert [name for name in OPTIONS if f"--{name}" not in shown.split()] == []


@pytest.mark.parametrize(
    "config",
    sorted(path for path in ROOT.glob("configs/*.yaml") if "pools:" not in path.read_text()),
    ids=lambda path: path.name,
)
def test_a_dry_run_of_each_example_needs_no_engine(config):
    result = invoke_dyn(
        "serve", "--config", config, "--dry-run", "--json", "--dyn-python", "/no/python"
    )
    assert json.loads(result.stdout)["settings"]["backend"]["value"] == config.stem


def test_the_short_help_adds_the_flags_of_the_engine_that_is_named():
    short, with_sim = (
        invoke_dyn("serve", "m", "-h", *more).stdout for more in ((), ("--backend=sim",))
    )
    assert "--dyn-workers" in short
    assert "--dyn-max-stops" not in short
    assert "--step-ms" in with_sim.removeprefix(short)


def test_the_help_says_how_to_install_a_missing_engine():
    missing = invoke_dyn("serve", "--help", "--backend", "vllm")
    assert (missing.returncode, "pip install" in missing.stdout) == (0, True)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("dyn sc", "scale"),
        ("dyn serve m --dyn-wo", "--dyn-workers"),
        ("dyn run --ex", "--exec"),
        ("dyn serve m --backend sg", "sglang"),
        ("dyn bench --workload mu", "multi-turn"),
    ],
)
def test_the_shell_completes_commands_flags_and_values(typed, offered):
    words = {"COMP_WORDS": typed, "COMP_CWORD": typed.count(" ")}
    assert invoke_dyn(env={"_DYN_COMPLETE": "complete_bash", **words}).stdout.split() == [offered]


def test_a_dry_run_shows_origins_and_engine_arguments():
    result = invoke_dyn("serve", "--backend=vllm", "--dry-run", "-tp", 2, env={"DYN_WORKERS": 2})
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["dyn-workers", "2", "DYN_WORKERS"] in rows
    assert ["-tp", "2", "command", "line"] in rows
    assert rows[-1] == ["worker-1:", "vllm", "--model", MODEL, "-tp", "2"]
    assert f"No model was given, so dyn uses its default, {MODEL}" in result.stderr


def test_output_is_utf8_in_an_ascii_locale(tmp_path):
    config = tmp_path / "dyn.yaml"
    config.write_text("backend: sim\nserved-model-name: Zoë\n", "utf-8")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    result = run_dyn("serve", "--config", config, "--dry-run", env=ascii_locale)
    assert ["served-model-name", "Zoë"] in [line.split()[:2] for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("version", "gpus", "backend"),
    [("1.0", "0", "vllm"), ("1.0", "", "transformers"), ("1.0+cpu", "", "vllm")],
)
def test_vllm_is_picked_where_it_can_run(tmp_path, version, gpus, backend):
    venv.create(tmp_path)
    site = next(tmp_path.glob("lib/*/site-packages"))
    (site / "vllm.py").touch()
    (site / "vllm-1.dist-info").mkdir()
    (site / "vllm-1.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    env = {"CUDA_VISIBLE_DEVICES": gpus, "VLLM_TARGET_DEVICE": None}
    result = invoke_dyn("serve", "--dry-run", "--dyn-python", tmp_path, env=env)
    assert f"Using the {backend} backend, because" in result.stderr


@pytest.mark.usefixtures("model")
def test_the_sim_example_serves_the_openai_client():
    with Server("--config", ROOT / "configs/sim.yaml") as server, server.ready().openai() as client:
        chunks = client.chat.completions.create(model="sim", messages=HELLO, stream=True)
        assert len("".join(chunk.choices[0].delta.content for chunk in chunks).split()) == 32


@pytest.mark.slow
def test_yaml_false_turns_caching_off_and_a_list_serves_two_names(start_sim, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("enable-prefix-caching: false\nserved-model-name: [red, blue]\nstep-ms: 0")
    with start_sim("--config", config) as server:
        usages = [server.ready().chat(model=name).json()["usage"] for name in ("red", "blue")]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0]


@pytest.mark.slow
def test_a_terminal_gets_the_live_display_and_then_its_cursor_back(model):
    ours, theirs = pty.openpty()
    command = [DYN, "serve", model, "--backend", "sim", "--port", "0"]
    env, screen = environment(TERM="xterm", CI=None, LC_ALL="C.UTF-8"), b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while b"Try it" not in screen:
                screen += os.read(ours, 4096)
        process.terminate()
    os.close(ours)
    assert process.returncode == 0
    assert "✓" in screen.decode()
    assert screen.rindex(b"\x1b[?25h") > screen.rindex(b"\x1b[?25l")


@pytest.mark.parametrize(("backend", "status"), [("sim", 0), ("nope", 1)])
def test_doctors_exit_status_says_whether_it_found_a_problem(model, backend, status):
    assert invoke_dyn("doctor", model, "--backend", backend, "--port", 0).returncode == status
