"""The commands of the files in configs/, run on simulated hosts with the sim backend."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.cli import invoke_dyn
from tests.support.engines import ROOT
from tests.support.network import BRIDGE_ADDRESS, create_bridge, require, simulate_host
from tests.support.server import DYN, HELLO, Server, environment, read_events

pytestmark = pytest.mark.slow

CONFIGS = ROOT / "configs"
SECRET = "sixteen or more characters"
LONG = {"messages": HELLO, "stream": True, "ignore_eos": True, "max_tokens": 60}
# Stands in for srun: drops its options, and runs the task here and on the second host.
SRUN = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
SLURM_NODEID=1 $SECOND_HOST "$@" &
SLURM_NODEID=0 "$@" && wait $!
"""


@pytest.fixture(scope="module", autouse=True)
def _bridge():
    require(all(map(shutil.which, ("ip", "nsenter"))), "iproute2")
    create_bridge()


def check_stream_outlives_sigterm(url, api_key, process):
    headers = {"authorization": f"Bearer {api_key}"}
    with (
        httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http,
        http.stream("POST", "/v1/chat/completions", json=LONG) as response,
    ):
        events = read_events(response)
        next(events)
        process.send_signal(signal.SIGTERM)
        *_, last, done = events
    assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert process.wait(120) == 0


def test_the_one_pod_example_passes_its_probes_and_drains(model):
    deployment, _ = yaml.safe_load_all((CONFIGS / "kubernetes/one-pod.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    role, _, *flags = container["args"]
    flags.remove("--host=0.0.0.0")  # the image's own default must be enough, as for `docker run -p`
    dockerfile = (CONFIGS / "Dockerfile").read_text()
    env = dict(re.findall(r"^ENV (DYN_\w+)=(\S+)", dockerfile, re.MULTILINE))
    env |= {variable["name"]: SECRET for variable in container["env"]}
    port = container["ports"][0]["containerPort"]
    with (
        simulate_host(2) as host,
        Server(
            model, *flags, "--backend=sim", role=role, port=port, env=env, prefix=host.prefix
        ) as server,
    ):
        server.ready()
        url = f"http://{host.address}:{port}"
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert httpx.get(url + container[probe]["httpGet"]["path"], trust_env=False).is_success
        check_stream_outlives_sigterm(url, SECRET, server.process)
        drain_s = re.search(r"Open requests have (\d+) s", server.log)[1]
        assert pod["terminationGracePeriodSeconds"] > int(drain_s) + 15


def test_the_slurm_job_on_two_nodes_serves_and_drains(model, tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    with simulate_host(3) as second, ExitStack() as stack:
        env = environment(
            PATH=os.pathsep.join([str(tmp_path), str(Path(DYN).parent), os.environ["PATH"]]),
            SECOND_HOST=" ".join(second.prefix),
            SLURMD_NODENAME=BRIDGE_ADDRESS,
            SLURM_JOB_ID=42,
            SLURM_JOB_NUM_NODES=2,
            SLURM_CPUS_PER_TASK=1,
        )
        command = [CONFIGS / "slurm/several-nodes.sbatch", model, "--backend", "sim"]
        job = stack.enter_context(
            subprocess.Popen(["bash", *command], cwd=tmp_path, env=env, start_new_session=True)
        )
        stack.callback(lambda: job.poll() is None and os.killpg(job.pid, signal.SIGKILL))
        assert invoke_dyn("wait", "--port", 20042, "--timeout", 120).returncode == 0

        client_file = tmp_path / "dyn-42.env"
        assert stat.S_IMODE(client_file.stat().st_mode) == 0o600
        client = dict(re.findall(r"export (\w+)=(\S+)", client_file.read_text()))
        assert httpx.get(f"{client['OPENAI_BASE_URL']}/models", trust_env=False).status_code == 401
        check_stream_outlives_sigterm(client["DYN_URL"], client["DYN_API_KEY"], job)


@pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")
def test_the_helm_chart_renders_commands_that_dyn_accepts(model):
    values = {
        "discovery": f"etcd://root@{BRIDGE_ADDRESS}:2379/test",
        "drainTimeoutSeconds": 300,
        "worker": {"model": str(model), "backend": "sim", "args": ["--seed", 1_000_000]},
        "pools": {"prefill": {"role": "prefill", "gpus": 0}, "wide": {"nodes": 2}},
    }
    command = ["helm", "template", "test", CONFIGS / "helm/dyn", "--values", "-"]
    rendered = subprocess.check_output(command, input=json.dumps(values), text=True)
    settings = {}
    for document in yaml.safe_load_all(rendered):
        if document["kind"] == "Deployment":
            name, pod = document["metadata"]["name"], document["spec"]["template"]["spec"]
            (container,) = pod["containers"]
            env = {variable["name"]: SECRET for variable in container["env"]}
            env["DYN_LINK_HOST"] = BRIDGE_ADDRESS
            result = invoke_dyn(*container["args"], "--dry-run", "--json", env=env)
            assert result.returncode == 0, result.stderr
            assert pod["terminationGracePeriodSeconds"] > 300 + 15
            assert ("limits" in container["resources"]) == ("wide" in name)
            settings[name] = container["args"]
    assert settings.keys() == {"test-frontend", "test-prefill", "test-wide", "test-wide-node-1"}
    assert "--dyn-role=prefill" in settings["test-prefill"]
    assert {"--nnodes=2", "--node-rank=1", "1000000"} <= set(settings["test-wide-node-1"])
