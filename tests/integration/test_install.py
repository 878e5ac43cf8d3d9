"""dyn as users install it: into a clean environment, and run from outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import ROOT
from tests.support.models import model_dir
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def shell(script, *args):
    """With the functions by which the project's own set-up installs."""
    command = ["bash", "-euc", f'source "$0/scripts/lib/packages.sh"; {script}', ROOT, *args]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The working tree, as a repository and as a wheel."""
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


def answer(venv, *flags):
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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_transformers_extra_serves(sources, venv, source):
    torch = next(
        line for line in (ROOT / "constraints.txt").read_text().split() if "torch==" in line
    )
    shell('install_cpu_torch "$1" "$2"', venv, torch.removeprefix("torch=="))
    package = f"dyn-cli[transformers] @ {sources[source]}"
    shell('install_into "$1" -c "$0/constraints.txt" "$2"', venv, package)
    assert "Paris" in answer(venv)["choices"][0]["message"]["content"]


def test_the_base_install_is_small_and_serves_through_another_interpreter(sources, venv):
    """Unconstrained, so that it gets version 1 of tokenizers."""
    shell('install_into "$1" "$2"', venv, sources["wheel"])
    (site,) = venv.glob("lib/*/site-packages")
    assert sum(path.stat().st_size for path in site.rglob("*")) < 150e6
    assert not (site / "torch").exists()
    assert list(site.glob("tokenizers-1.*"))

    own = answer(venv, "--backend", "sim")
    assert own["choices"] == answer(Path(sys.prefix), "--backend", "sim")["choices"]
    borrowed = answer(venv, "--dyn-python", sys.executable)
    assert "Paris" in borrowed["choices"][0]["message"]["content"]
