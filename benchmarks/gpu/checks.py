"""Each check starts dyn on vLLM, and returns a line about what it saw or raises `CheckFailed`."""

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

from benchmarks.gpu.servers import CheckFailed, Launcher, Server, cached_tokens, run_dyn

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


def check_verify(launcher: Launcher, model: Path) -> str:
    result = run_dyn("verify", *launcher.dyn_arguments(model), "--json")
    (log := launcher.logs / "verify.log").write_text(result.stderr + result.stdout)
    _require(bool(result.stdout), f"dyn verify did not finish; see {log}")
    checks = json.loads(result.stdout)["checks"]
    failed = [f"{c['check']} ({c['detail']})" for c in checks if c["result"] == "FAIL"]
    _require(not failed, ", ".join(failed))
    return f"{sum(check['result'] == 'pass' for check in checks)} checks of dyn verify passed"


def check_grammars(launcher: Launcher, model: Path) -> str:
    """Send both grammar backends' requests and free ones together, so that they share batches."""

    def ask(seed: int) -> None:
        backend = ("llguidance", "xgrammar", None)[seed % 3]
        if backend is None:
            reply = server.chat("What is the capital of France?", max_tokens=20)
            _require("Paris" in reply["message"]["content"], f"a free answer was {reply}")
            return
        constraint = {"json": _PERSON, "backend": backend}
        fields = {"temperature": 1, "seed": seed, "max_tokens": 200}
        reply = server.chat("Describe a person as JSON.", structured_outputs=constraint, **fields)
        try:
            jsonschema.validate(json.loads(reply["message"]["content"]), _PERSON)
        except (ValueError, jsonschema.ValidationError) as error:
            raise CheckFailed(f"{backend} let {reply['message']['content']!r} through") from error

    with launcher.serve("grammars", model) as server, ThreadPoolExecutor(24) as threads:
        list(threads.map(ask, range(24)))
    return "16 sampled responses fit their schema, batched with 8 free ones"


def check_kill(launcher: Launcher, model: Path) -> str:
    """Kill one of two workers in mid-stream. Where there is a GPU, the two share it."""
    gpus = json.loads(run_dyn("doctor", *launcher.dyn_arguments(model), "--json").stdout)["checks"]
    first_gpu = next((g[1] for c in gpus if (g := re.fullmatch(r"GPU (\S+)", c["check"]))), None)
    sharing = ("--dyn-gpus", first_gpu, "--gpu-memory-utilization", 0.4) if first_gpu else ()
    with launcher.serve("kill", model, "--dyn-workers", 2, *sharing) as server:
        tokens, victim = 0, None
        for token_ids in server.stream("Once upon a time", 1000 if first_gpu else 100):
            tokens += len(token_ids)
            if victim is None:
                victim = next(w for w in server.workers() if w["ranks"][0]["active_requests"])
                psutil.Process(victim["pid"]).kill()
        _require(tokens == (1000 if first_gpu else 100), f"the stream had {tokens} tokens")
        _require(server.metric("dyn_moves_total") == 1, "the stream did not change workers")
        _wait_for("the killed worker's restart", lambda: _all_ready(server), 600)
        server.chat("Hello!", max_tokens=4, dyn={"worker": victim["id"]})
    return "a stream outlived kill -9 of its worker, which then restarted beside the other"


def check_ngram(launcher: Launcher, model: Path) -> str:
    with launcher.serve("ngram", model, "--speculative-config", _NGRAM) as server:
        text = server.complete("a b c d e " * 20, max_tokens=50)["choices"][0]["text"]
        _require("a b c d e a b c" in text, f"the repeated text went on as {text!r}")
        _wait_for("accepted tokens", lambda: server.metric("dyn_spec_accepted_tokens_total") > 0)
        length = server.metric("dyn_spec_mean_acceptance_length")
    return f"ngram speculation has a mean acceptance length of {length:.1f}"


def check_tiers(launcher: Launcher, model: Path) -> str:
    """Blocks from a tier must give exactly the logprobs that they gave from the GPU's cache."""
    prompts = [Random(n).choices(range(1000, 20000), k=_PROMPT_TOKENS) for n in range(6)]

    def score(prompt: list[int]) -> tuple[int, list[float]]:
        completion = server.complete(prompt, max_tokens=8, ignore_eos=True, logprobs=0)
        return cached_tokens(completion), completion["choices"][0]["logprobs"]["token_logprobs"]

    def compare(tier: str) -> None:
        found = list(map(score, prompts))
        _require(found == from_gpu, f"the {tier} tier gave {found}, and the GPU's cache {from_gpu}")
        _wait_for(
            f"{tier} loads", lambda: server.metric("dyn_tier_loaded_blocks_total", tier=tier) > 0
        )

    with tempfile.TemporaryDirectory() as folder:
        flags = (*_SMALL_CACHE, "--dyn-kv-host-size", "1GiB")
        flags += ("--dyn-kv-disk-size", "1GiB", "--dyn-kv-disk-dir", folder)
        with launcher.serve("host tier", model, *flags) as server:
            from_gpu = [(score(prompt), score(prompt))[1] for prompt in prompts]
            compare("host")
            saved = len(prompts) * (_PROMPT_TOKENS // 32)
            _wait_for(
                "disk writes",
                lambda: server.metric("dyn_tier_saved_blocks_total", tier="disk") >= saved,
            )
        with launcher.serve("disk tier", model, *flags) as server:
            compare("disk")
    return "host memory, and the disk after a restart, gave the same logprobs as the GPU's cache"


def _all_ready(server: Server) -> bool:
    workers = server.workers()
    return any(w["restarts"] for w in workers) and all(w["state"] == "ready" for w in workers)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


def _wait_for(what: str, condition: Callable[[], bool], timeout_s: float = _WAIT_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        _require(time.monotonic() < deadline, f"waited {timeout_s} s for {what} in vain")
        time.sleep(0.1)


CHECKS = {
    "verify": check_verify,
    "grammars": check_grammars,
    "kill": check_kill,
    "ngram": check_ngram,
    "tiers": check_tiers,
}
