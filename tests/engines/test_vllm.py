"""Real vLLM, in an environment that lacks dyn. One set of engines runs at a time."""

import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from dyn_cli.backends.vllm.flags import ALIASES, SERVER_FLAGS
from dyn_cli.config.options import is_dyn_option
from tests.support.engines import ROOT, VLLM, engine_core
from tests.support.models import MODEL, model_dir
from tests.support.server import (
    HELLO,
    Server,
    environment,
    free_port,
    is_running,
    run_dyn,
    text_of,
    wait_until,
)

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 24, "return_token_ids": True}
USAGE = {"include_usage": True}
ROWS = {"type": "array", "items": {"const": {"a": 1}}, "minItems": 100}
REQUESTS = [
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Capital of France?"}]}),
    ("/v1/chat/completions", {"messages": [{"role": "system", "content": "Be brief. 雪"}, *HELLO]}),
    ("/v1/completions", {"prompt": "def fibonacci(n):"}),
    ("/v1/completions", {"prompt": "1, 2, 3,", "stop": [", 7"]}),
    ("/v1/completions", {"prompt": "la la la", "repetition_penalty": 1.5, "frequency_penalty": 1}),
    ("/v1/chat/completions", {"messages": HELLO, "min_tokens": 20, "logit_bias": {"2": 100}}),
    ("/v1/chat/completions", {"messages": HELLO, "temperature": 1, "seed": 7, "top_k": 40}),
]


def answers(http):
    bodies = [
        http.post(path, json={"model": MODEL} | GREEDY | body).json() for path, body in REQUESTS
    ]
    return [
        {
            "token_ids": choice["token_ids"],
            "text": choice["text"] if "text" in choice else choice["message"]["content"],
            "finish_reason": choice["finish_reason"],
            "prompt_tokens": body["usage"]["prompt_tokens"],
        }
        for body in bodies
        for choice in body["choices"]
    ]


def start(*args):
    model_dir(weights=True)
    return Server(*args, "--dyn-python", VLLM.python, *VLLM.flags, env=VLLM.env)


def story(topic):
    return [{"role": "user", "content": f"{topic} is what this story is about. " * 12}]


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def plain_vllm_answers(tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("vllm") / "log"
    command = [
        *(Path(VLLM.python).with_name("vllm"), "serve", model_dir(weights=True), *VLLM.flags),
        *("--served-model-name", MODEL, "--max-model-len", "2048"),
        *("--host", "127.0.0.1", "--port", str(port)),
    ]
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command, env=environment(**VLLM.env), stdout=output, stderr=output
        ) as vllm,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):
        try:
            wait_until(
                lambda: "startup complete" in log.read_text() or vllm.poll() is not None, 500
            )
            assert vllm.poll() is None, log.read_text()
            return answers(http)
        finally:
            for process in psutil.Process(vllm.pid).children(recursive=True):
                process.kill()
            vllm.kill()


@pytest.mark.engine
class TestTwoWorkers:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(plain_vllm_answers):
        with start("--config", ROOT / "configs/vllm.yaml") as server:
            yield server.ready()
            processes = server.descendants()
            assert server.stop() == 0, server.log
            assert not any(map(is_running, processes))

    def test_tokens_equal_those_of_plain_vllm_serve(self, server, plain_vllm_answers):
        assert answers(server.http) == plain_vllm_answers

    def test_the_openai_client_streams(self, server, plain_vllm_answers):
        with server.openai() as client:
            chunks = client.chat.completions.create(
                model=MODEL, stream=True, temperature=0, max_tokens=24, **REQUESTS[0][1]
            )
            pieces = [chunk.choices[0].delta.content for chunk in chunks]
        assert len(pieces) > 2
        assert "".join(pieces) == plain_vllm_answers[0]["text"]

    def test_the_flags_reached_the_engine(self, server):
        engines = [worker["engine"] for worker in server.workers()]
        assert [(e["block_size"], e["context_length"]) for e in engines] == [(32, 2048)] * 2

    @pytest.mark.parametrize("salt", [None, "tenant"])
    def test_a_follow_up_goes_to_the_worker_that_holds_its_prefix(self, server, salt):
        openings = {"worker-0": story("A fox"), "worker-1": story("The moon")}
        for worker, messages in openings.items():
            blocks = server.total("cached_blocks")
            first = server.chat(messages, max_tokens=4, cache_salt=salt, dyn={"worker": worker})
            messages += [first.json()["choices"][0]["message"], *HELLO]
            wait_until(lambda: server.total("cached_blocks") >= blocks + 3)  # noqa: B023
        for worker in ("worker-1", "worker-1", "worker-0", "worker-0"):
            follow_up = server.chat(openings[worker], max_tokens=1, cache_salt=salt)
            assert follow_up.headers["x-dyn-worker"] == worker
            assert cached_tokens(follow_up) >= 96

    def test_what_would_kill_the_engine_or_be_ignored_is_refused(self, server):
        for field, fields in {
            "logit_bias": {"logit_bias": dict.fromkeys(range(1025), 1)},
            "priority": {"priority": 1},
        }.items():
            assert server.complete("a", **fields).json()["error"]["param"] == field

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_client_that_leaves_aborts_its_request_in_the_engine(self, server, stream):
        with server.unanswered(messages=HELLO, ignore_eos=True, stream=stream):
            wait_until(lambda: server.total("engine_running"))
        server.wait_until_idle()

    def test_a_stream_outlives_an_engine_core_and_then_the_last_worker(self, server):
        fields = {"temperature": 0, "ignore_eos": True, "max_tokens": 100, "stream_options": USAGE}
        shape = {"structured_outputs": {"json": ROWS}, "dyn": {"worker": "worker-0"}}
        question, busy = story("Ice") * 3, psutil.Process(server.workers()[0]["pid"])
        # This also draws the stream to worker-0, which then holds its prompt.
        expected = server.chat(question, **fields, dyn=shape["dyn"]).json()
        with server.stream(question, **fields) as events, server.stream(**shape, after=4) as shaped:
            start = [next(events) for _ in range(5)]
            engine_core(busy).kill()
            *_, error, _ = shaped
            start += [next(events) for _ in range(20)]
            server.strike()
            *rest, usage, _ = events
        assert "in the middle of a grammar" in error["error"]["message"]
        assert text_of(start + rest) == expected["choices"][0]["message"]["content"]
        assert usage["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
        assert server.model()["moves"]["crash"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-modle-len", "8"], "Did you mean --max-model-len?"),
        (["--lora-modules", "a=b"], "needs --enable-lora"),
        (["--served-model-name", "a", "--enable-lora", "--lora-modules", "a=b"], "named a"),
        (["--runner", "pooling"], "serves only text generation"),
        (["--", "--tokenizer", "other"], "dyn must see --tokenizer too"),
        (["--no-disable-log-stats", "--max-model-len", "99999"], "max_position_embeddings=8192"),
    ],
)
def test_flags_that_vllm_rejects_fail_before_weights_load(flags, message):
    own = ("--backend", "vllm", "--dyn-python", VLLM.python, "--port", 0)
    result = run_dyn("serve", model_dir(weights=True), *own, *flags, env=VLLM.env)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
    assert "loading weights" not in result.stderr


def test_every_server_flag_is_sorted_and_every_alias_is_known():
    facts = VLLM.evaluate("""
import importlib.util
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser as Parser
def flags(parser):
    return [action.option_strings for action in parser._actions if action.option_strings]
print(json.dumps({
    "serve": flags(make_arg_parser(Parser(add_help=False))),
    "engine": flags(AsyncEngineArgs.add_cli_args(Parser(add_help=False))),
    "has_dyn": bool(importlib.util.find_spec("dyn_cli")),
}))""")

    def name(spellings):
        return next(flag[2:] for flag in spellings if flag.startswith("--"))

    serve, engine = (set(map(name, facts[parser])) for parser in ("serve", "engine"))
    assert {flag for flag in serve - engine - set(SERVER_FLAGS) if not is_dyn_option(flag)} == {
        "lora-modules"
    }
    assert set(SERVER_FLAGS) - serve == set()
    shorts = {s[1:]: name(group) for group in facts["serve"] for s in group if s[1] != "-"}
    assert {short: long for short, long in shorts.items() if not is_dyn_option(short)} == ALIASES
    assert not facts["has_dyn"]


def test_vllms_own_records_of_speculation_become_dyns():
    """vLLM cannot speculate on a CPU without Triton, so its records are filled in by hand."""
    totals, per_request = VLLM.evaluate(
        """
from types import SimpleNamespace
import msgspec
from vllm.outputs import CompletionOutput
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics, SchedulerStats
from vllm.v1.spec_decode.metrics import SpecDecodingStats
from dyn_cli.backends.vllm import engine

loads, metrics = [engine.RankLoad()], RequestSpecDecodeMetrics.new(3)
for accepted in (3, 0, 2):
    metrics.observe(3, accepted, 3)
    (step := SpecDecodingStats.new(3)).observe_draft_stats_per_req(3, accepted, 3)
    engine._LoadLogger(loads, None).record(SchedulerStats(spec_decoding_stats=step))
output = CompletionOutput(0, "", [1], None, None, "stop", spec_decode_metrics=metrics)
result = SimpleNamespace(outputs=[output], prompt_logprobs=None, num_cached_tokens=0)
both = loads[0].speculation, engine._output(None, result).speculation
print(json.dumps(msgspec.to_builtins(both)))
""",
        with_dyn=True,
    )
    assert totals == per_request == {"drafts": 3, "drafted_tokens": 9, "accepted_tokens": 5}
