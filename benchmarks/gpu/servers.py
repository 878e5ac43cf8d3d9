"""Start `dyn serve` or `vllm serve` on loopback, and send it requests."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

DYN = (sys.executable, "-m", "dyn_cli")
MODEL_NAME = "m"
START_TIMEOUT_S = 1800
_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}

Json = dict[str, Any]


class CheckFailed(Exception):
    """A check found a problem, which the message describes."""


@dataclass(frozen=True)
class GpuServer:
    """A running `dyn serve` or `vllm serve`. Requests are greedy unless they set a temperature."""

    http: httpx.Client
    process: psutil.Popen

    def post(self, route: str, **body: object) -> Json:
        response = self.http.post(route, json={"model": MODEL_NAME, "temperature": 0, **body})
        if not response.is_success:
            raise CheckFailed(
                f"{route} returned HTTP {response.status_code}: {response.text[:300]}"
            )
        return response.json()

    def complete(self, prompt: str | list[int], **fields: object) -> Json:
        return self.post("/v1/completions", prompt=prompt, **fields)

    def chat(self, text: str, **fields: object) -> str:
        """Send one user message, and return the text of the response."""
        messages = [{"role": "user", "content": text}]
        response = self.post("/v1/chat/completions", messages=messages, **fields)
        return response["choices"][0]["message"]["content"]

    def stream(self, prompt: str, max_tokens: int) -> Iterator[list[int]]:
        """Yield the token ids of each chunk of a greedy completion."""
        body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    if "choices" not in event:
                        raise CheckFailed(f"a stream ended with {event}")
                    yield event["choices"][0]["token_ids"]

    def list_workers(self) -> list[Json]:
        return self.http.get("/dyn/status").json()["workers"]

    def read_metric(self, name: str, **labels: str) -> float:
        """Return the sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for processes in families for sample in processes.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def read_engine_core_cpu_s(self) -> float:
        """Return the CPU time that vLLM's EngineCore processes have used."""
        children = self.process.children(recursive=True)
        cores = (p for p in children if "EngineCore" in p.name() + "".join(p.cmdline()))
        return sum(sum(core.cpu_times()[:2]) for core in cores)


@dataclass(frozen=True)
class ServerStarter:
    """Starts servers with the user's engine flags. Run one at a time, so it has the whole GPU."""

    engine_python: str
    engine_flags: Sequence[str]
    log_dir: Path

    def build_dyn_arguments(self, model: Path, *flags: object) -> list[str]:
        engine = ["--backend", "vllm", "--dyn-python", self.engine_python]
        return [str(model), *engine, *self.engine_flags, *map(str, flags)]

    @contextmanager
    def serve(
        self, label: str, model: Path, *flags: object, plain_vllm: bool = False
    ) -> Iterator[GpuServer]:
        """Run dyn, or `vllm serve` with `plain_vllm`. `label` names the log file."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [*DYN, "serve", *self.build_dyn_arguments(model, *flags)]
        if plain_vllm:
            command = [self.engine_python, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
            command += [*self.engine_flags, *map(str, flags), "--enable-prompt-tokens-details"]
        command += ["--served-model-name", MODEL_NAME, "--host", "127.0.0.1", "--port", str(port)]
        log = self.log_dir / f"{'_'.join(label.split())}.log"
        with (
            log.open("w") as output,
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=START_TIMEOUT_S, trust_env=False
            ) as http,
        ):
            process = psutil.Popen(command, stdout=output, stderr=output, env=_build_environment())
            try:
                server = GpuServer(http, process)
                _wait_until_ready(server, log, plain_vllm=plain_vllm)
                yield server
            finally:
                _stop(process)


def _build_environment() -> dict[str, str]:
    """Return this process's environment without server settings, such as an API key or a port."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("DYN_", "VLLM_API_KEY"))}
    return kept | _NO_TELEMETRY


def run_dyn(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [*DYN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=_build_environment())


def get_cached_tokens(completion: Json) -> int:
    return (completion["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def _wait_until_ready(server: GpuServer, log: Path, *, plain_vllm: bool) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            is_healthy = server.http.get("/health").is_success
            if is_healthy and (
                plain_vllm or all(w["state"] == "ready" for w in server.list_workers())
            ):
                return
        time.sleep(0.25)
    raise CheckFailed(f"the server did not start; see {log}")


def _stop(process: psutil.Popen) -> None:
    if process.poll() is not None:
        return
    processes = [process, *process.children(recursive=True)]
    process.terminate()
    for survivor in psutil.wait_procs(processes, timeout=30)[1]:
        with suppress(psutil.NoSuchProcess):
            survivor.kill()
