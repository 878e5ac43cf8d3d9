"""Correctness checks of dyn on vLLM. Each returns a one-line summary or raises `CheckFailed`."""

import json
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import jsonschema
import psutil

from benchmarks.gpu.servers import CheckFailed, GpuServer, ServerStarter, get_cached_tokens, run_dyn

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
_NGRAM = '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}'
_SMALL_CACHE = ("--block-size", 32, "--num-gpu-blocks-override", 20, "--max-model-len", 512)
_PROMPT_TOKENS = 257
_WAIT_S = 30


def check_verify(starter: ServerStarter, model: Path) -> str:
    result = run_dyn("verify", *starter.build_dyn_arguments(model), "--json")
    log = starter.log_dir / "verify.log"
    log.write_text(result.stderr + result.stdout)
    _require(bool(result.stdout), f"dyn verify did not finish; see {log}")
    checks = json.loads(result.stdout)["checks"]
    failed = [f"{c['check']} ({c['detail']})" for c in checks if c["result"] == "FAIL"]
    _require(not failed, ", ".join(failed))
    return f"{sum(check['result'] == 'pass' for check in checks)} checks of dyn verify passed"


def check_grammars(starter: ServerStarter, model: Path) -> str:
    """Batch requests for both grammar backends together with unconstrained ones."""

    def check_response(seed: int) -> None:
        backend = ("llguidance", "xgrammar", None)[seed % 3]
        if backend is None:
            text = server.chat("What is the capital of France?", max_tokens=20)
            _require("Paris" in text, f"an unconstrained response does not name Paris: {text!r}")
            return
        constraint = {"json": _PERSON, "backend": backend}
        fields = {"temperature": 1, "seed": seed, "max_tokens": 200}
        text = server.chat("Describe a person as JSON.", structured_outputs=constraint, **fields)
        try:
            jsonschema.validate(json.loads(text), _PERSON)
        except (ValueError, jsonschema.ValidationError) as error:
            raise CheckFailed(f"{backend}'s output breaks the schema: {text!r}") from error

    with starter.serve("grammars", model) as server, ThreadPoolExecutor(24) as threads:
        list(threads.map(check_response, range(24)))
    return "16 sampled responses fit their schema, batched with 8 unconstrained ones"


def check_kill(starter: ServerStarter, model: Path) -> str:
    """Kill one of two workers in mid-stream. Where there is a GPU, the two share it."""
    first_gpu = _find_first_gpu(starter, model)
    max_tokens = 1000 if first_gpu else 100
    sharing = ("--dyn-gpus", first_gpu, "--gpu-memory-utilization", 0.4) if first_gpu else ()
    with starter.serve("kill", model, "--dyn-workers", 2, *sharing) as server:
        tokens, victim = 0, None
        for token_ids in server.stream("Once upon a time", max_tokens):
            tokens += len(token_ids)
            if victim is None:
                victim = next(w for w in server.list_workers() if w["ranks"][0]["active_requests"])
                psutil.Process(victim["pid"]).kill()
        _require(tokens == max_tokens, f"the stream had {tokens} tokens, not {max_tokens}")
        _require(server.read_metric("dyn_moves_total") == 1, "the stream did not migrate")
        _wait_for("the killed worker's restart", lambda: _has_restarted(server), 600)
        server.chat("Hello!", max_tokens=4, dyn={"worker": victim["id"]})
    return "a stream survived kill -9 of its worker, and that worker restarted"


def check_ngram(starter: ServerStarter, model: Path) -> str:
    with starter.serve("ngram", model, "--speculative-config", _NGRAM) as server:
        text = server.complete("a b c d e " * 20, max_tokens=50)["choices"][0]["text"]
        _require(
            "a b c d e a b c" in text, f"the model did not repeat the prompt's pattern: {text!r}"
        )
        _wait_for(
            "accepted tokens", lambda: server.read_metric("dyn_spec_accepted_tokens_total") > 0
        )
        length = server.read_metric("dyn_spec_mean_acceptance_length")
    return f"ngram speculative decoding has a mean acceptance length of {length:.1f} tokens"


def check_tiers(starter: ServerStarter, model: Path) -> str:
    """Check that blocks loaded from a tier give exactly the logprobs that the GPU's cache gave."""
    prompts = [Random(n).choices(range(1000, 20000), k=_PROMPT_TOKENS) for n in range(6)]

    def score(prompt: list[int]) -> tuple[int, list[float]]:
        completion = server.complete(prompt, max_tokens=8, ignore_eos=True, logprobs=0)
        return get_cached_tokens(completion), completion["choices"][0]["logprobs"]["token_logprobs"]

    def compare(tier: str) -> None:
        found = list(map(score, prompts))
        _require(found == from_gpu, f"the {tier} tier gave {found}, and the GPU's cache {from_gpu}")
        _wait_for(
            f"{tier} loads",
            lambda: server.read_metric("dyn_tier_loaded_blocks_total", tier=tier) > 0,
        )

    with tempfile.TemporaryDirectory() as directory:
        flags = (*_SMALL_CACHE, "--dyn-kv-host-size", "1GiB")
        flags += ("--dyn-kv-disk-size", "1GiB", "--dyn-kv-disk-dir", directory)
        with starter.serve("host tier", model, *flags) as server:
            # The second run of each prompt hits the GPU's cache.
            from_gpu = [(score(prompt), score(prompt))[1] for prompt in prompts]
            compare("host")
            saved = len(prompts) * (_PROMPT_TOKENS // 32)
            _wait_for(
                "disk writes",
                lambda: server.read_metric("dyn_tier_saved_blocks_total", tier="disk") >= saved,
            )
        with starter.serve("disk tier", model, *flags) as server:
            compare("disk")
    return "host memory, and the disk after a restart, gave the same logprobs as the GPU's cache"


def _find_first_gpu(starter: ServerStarter, model: Path) -> str | None:
    """Return the id of the first GPU that `dyn doctor` lists, if there is any."""
    report = json.loads(run_dyn("doctor", *starter.build_dyn_arguments(model), "--json").stdout)
    matches = (re.fullmatch(r"GPU (\S+)", check["check"]) for check in report["checks"])
    return next((match[1] for match in matches if match), None)


def _has_restarted(server: GpuServer) -> bool:
    workers = server.list_workers()
    return any(w["restarts"] for w in workers) and all(w["state"] == "ready" for w in workers)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


def _wait_for(what: str, condition: Callable[[], bool], timeout_s: float = _WAIT_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        _require(time.monotonic() < deadline, f"timed out after {timeout_s} s waiting for {what}")
        time.sleep(0.1)


CHECKS = {
    "verify": check_verify,
    "grammars": check_grammars,
    "kill": check_kill,
    "ngram": check_ngram,
    "tiers": check_tiers,
}
