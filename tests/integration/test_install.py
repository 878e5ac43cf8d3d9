"""dyn as users install it: into a clean environment, and run from outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import ROOT
from tests.support.models import WHISPER, download_model, model_dir
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def shell(script, *args):
    """Run a script that can use the install functions of scripts/setup."""
    command = ["bash", "-euc", f'source "$0/scripts/lib/packages.sh"; {script}', ROOT, *args]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The URLs of the working tree as a git repository and as a wheel."""
    repository = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "dyn_cli", repository / "dyn_cli")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = "git -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false"
    shell(f'cd "$1"; git init -q; git add -A; {git} commit -qm all', repository)
    shell('"$2" -m pip wheel -q --no-deps -w "$1/dist" "$1"', repository, sys.executable)
    return {
        "wheel": next(repository.glob("dist/*.whl")).as_uri(),
        "git": f"git+{repository.as_uri()}",
    }


def serve_and_ask(venv, *flags):
    with Server(model_dir(weights=True), *flags, dyn=venv / "bin/dyn", cwd=venv) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        response = server.ready().chat(question, temperature=0, max_tokens=12, logprobs=True)
        assert server.stop() == 0
    return response.json()


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "v"], check=True)
    yield tmp_path / "v"
    shutil.rmtree(tmp_path / "v")


def test_a_git_url_installs_the_same_files_as_the_wheel(sources, tmp_path):
    installed = {}
    for name, source in sources.items():
        target = tmp_path / name
        shell('install_into "$0/.venv" --no-deps --target "$1" "$2"', target, f"dyn-cli @ {source}")
        files = [*target.glob("dyn_cli/**/*.py"), *target.glob("*.dist-info/METADATA")]
        installed[name] = {path.relative_to(target): path.read_bytes() for path in files}
        assert (target / "bin/dyn").exists()
    assert installed["git"] == installed["wheel"]
    assert len(installed["git"]) == len(list(ROOT.glob("dyn_cli/**/*.py"))) + 1


def test_the_transformers_extra_serves(sources, venv):
    torch = next(
        line for line in (ROOT / "constraints.txt").read_text().split() if "torch==" in line
    )
    quickly = "UV_COMPILE_BYTECODE=0"  # Most of torch's modules are never imported.
    shell(f'{quickly} install_cpu_torch "$1" "$2"', venv, torch.removeprefix("torch=="))
    package = f"dyn-cli[transformers] @ {sources['wheel']}"
    shell(f'{quickly} install_into "$1" -c "$0/constraints.txt" "$2"', venv, package)
    assert "Paris" in serve_and_ask(venv)["choices"][0]["message"]["content"]


def test_the_base_install_is_small_and_serves_through_another_interpreter(sources, venv):
    """This install has no constraints file, so that it gets version 1 of tokenizers."""
    shell('install_into "$1" "$2"', venv, sources["wheel"])
    (site,) = venv.glob("lib/*/site-packages")
    assert sum(path.stat().st_size for path in site.rglob("*")) < 150e6
    assert not (site / "torch").exists()
    assert list(site.glob("tokenizers-1.*"))

    own = serve_and_ask(venv, "--backend", "sim")
    assert own["choices"] == serve_and_ask(Path(sys.prefix), "--backend", "sim")["choices"]
    borrowed = serve_and_ask(venv, "--dyn-python", sys.executable)
    assert "Paris" in borrowed["choices"][0]["message"]["content"]

    whisper = download_model(WHISPER, weights=False)
    with Server(whisper, "--backend", "sim", dyn=venv / "bin/dyn") as server:
        assert server.exit_status() == 2
        assert "needs dyn's `audio` extra" in server.log
