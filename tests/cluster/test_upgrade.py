"""A cluster in which today's dyn meets the first release, through a real etcd."""

import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.cluster.test_etcd import SECRET, run_etcd, wait_for_workers
from tests.support.engines import ROOT
from tests.support.load import under_load
from tests.support.network import require
from tests.support.server import DYN, Server, free_port, run_dyn

pytestmark = pytest.mark.slow

FIRST_RELEASE = "e820b28"


@pytest.fixture(scope="module")
def old_dyn(tmp_path_factory):
    """The `dyn` command of the first release, on today's dependencies."""
    directory = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", FIRST_RELEASE, "dyn_cli"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"needs a checkout whose history has {FIRST_RELEASE}")
    subprocess.run(["tar", "x", "-C", directory], input=archive.stdout, check=True)
    command, path, python = directory / "dyn", *map(shlex.quote, (str(directory), sys.executable))
    command.write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {python} -P -m dyn_cli "$@"\n')
    command.chmod(0o755)
    return command


@pytest.fixture
def start(model, tmp_path):
    """Return a function that starts `frontend` or `worker` with a `dyn` command, in one cluster."""
    require(shutil.which("etcd"), "etcd")
    address = f"127.0.0.1:{free_port()}"
    with run_etcd(tmp_path / "etcd", f"http://{address}"), ExitStack() as stack:

        def start(dyn, role, name):
            flags = ("--dyn-discovery", f"etcd://{address}/test", "--dyn-name", name)
            if role == "worker":
                flags += (model, "--backend", "sim", "--served-model-name", "red", "--step-ms", 5)
            return stack.enter_context(Server(*flags, role=role, dyn=dyn, env=SECRET))

        yield start


def check_prefix_is_routed_and_reused(frontend, prompt):
    frontend.complete(prompt, max_tokens=1)
    response = frontend.complete(prompt, max_tokens=1)
    assert response.headers["x-dyn-expected-cached-tokens"] == "288"
    assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 288


def test_frontends_and_workers_of_both_releases_serve_together(start, old_dyn):
    old_worker = start(old_dyn, "worker", "old-worker")
    old, new = frontends = start(old_dyn, "frontend", "old"), start(DYN, "frontend", "new")
    for server in (old_worker, old, new):
        server.ready()
    wait_for_workers(frontends, 1)
    assert "Preprocessor: dyn's, because" in old_worker.log, "this is not the old release"

    check_prefix_is_routed_and_reused(new, list(range(100, 400)))
    constrained = {"structured_outputs": {"choice": ["left", "right"]}, "logprobs": True}
    expected = old.chat(**constrained).json()["choices"][0]["message"]["content"]
    assert expected in ("left", "right")
    assert new.chat(**constrained).json()["choices"][0]["message"]["content"] == expected
    newer_fields = {"allowed_token_ids": [1000], "bad_words": ["left"], "thinking_token_budget": 1}
    for name, value in newer_fields.items():
        error = new.chat(**{name: value}).json()["error"]
        assert error["param"] == name
        assert "runs an older release" in error["message"]
    assert "runs an older release" in run_dyn("scale", "1..3", "--dyn-name", "old-worker").stderr

    with under_load(old), under_load(new):
        start(DYN, "worker", "new-worker").ready()
        wait_for_workers(frontends, 2)
        assert run_dyn("stop", "--dyn-name", "old-worker").returncode == 0
        wait_for_workers(frontends, 1)
    assert old_worker.exit_status() == 0
    check_prefix_is_routed_and_reused(old, list(range(500, 800)))
    assert old.chat(**constrained).json()["choices"][0]["message"]["content"] == expected
    assert new.chat(allowed_token_ids=[1000], max_tokens=2).status_code == 200
    assert "Warning" not in old.log + new.log
