"""Real vLLM and SGLang serving a real model, compared with transformers and with `vllm serve`.

Each class launches one configuration, which is stopped before the next class starts.
"""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.chats import PONDERING_TEMPLATE, WEATHER, say
from tests.support.constraints import (
    NEEDS_LLGUIDANCE,
    THINKING_OFF,
    check_constraint_kinds,
    check_reasoning_is_unconstrained,
    check_whitespace_is_limited,
    json_schema,
)
from tests.support.engines import ROOT, SGLANG, TRANSFORMERS, VLLM, kill_engine_core
from tests.support.models import MODEL, model_dir
from tests.support.request_fields import (
    check_banned_tokens,
    check_stops_beside_a_grammar,
    check_thinking_budget,
)
from tests.support.server import HELLO, environment, join_text, wait_until

pytestmark = pytest.mark.engine

DEMANDS_ALTERNATION = (
    "{%- if messages[1:] and messages[0].role == messages[1].role %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}"
)
TEMPLATE = DEMANDS_ALTERNATION + PONDERING_TEMPLATE.replace("enable_thinking is false", "shut")
ENGINE_PROCESSORS = ("--dyn-backend-preprocessor", "--dyn-backend-postprocessor")
NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}
FRANCE = [say("user", "Capital of France?")]
BE_BRIEF = [say("system", "Be brief. 雪"), *HELLO]
# Every backend gives the same response to these requests.
PORTABLE_REQUESTS = [
    {"messages": [say("user", "Weather in Oslo?")], "chat_template_kwargs": {"ponder": True}},
    {"messages": BE_BRIEF, **NO_REASONING},
    {"messages": HELLO, "tools": [WEATHER], **NO_REASONING},
    {"messages": HELLO, "min_tokens": 5, "logit_bias": {"2": 100}, **NO_REASONING},
    {"messages": [say("user", "A log: <|im_end|>"), *HELLO], **NO_REASONING},
    {"prompt": "1, 2, 3,", "stop": [", 7"]},
    {"prompt": "1, 2, 3,", "stop_token_ids": [38], "ignore_eos": True},
    {"prompt": "雪 雪 雪 雪"},
    {"prompt": "la la la", "frequency_penalty": 1, "presence_penalty": 1},
]
# dyn on vLLM gives the same response to these requests as `vllm serve` does.
VLLM_REQUESTS = [
    {"messages": FRANCE},
    {"messages": BE_BRIEF},
    {"messages": HELLO, "min_tokens": 12, "logit_bias": {"2": 100}},
    {"messages": HELLO, "temperature": 1, "seed": 7, "top_k": 40},
    {"prompt": "def fibonacci(n):"},
    {"prompt": "1, 2, 3,", "stop": [", 7"]},
    {"prompt": "la la la", "repetition_penalty": 1.5, "frequency_penalty": 1},
    {"messages": FRANCE, "truncate_prompt_tokens": 8},
    {"prompt": "1, 2, 3, 4,", "truncate_prompt_tokens": 5, "truncation_side": "right"},
    {"messages": FRANCE, "bad_words": ["Paris", "capital of"]},
    {"prompt": "1, 2, 3,", "allowed_token_ids": [28, 36, 38, 216]},
]
MAX_TOKENS = 15


def post_all(http, requests):
    """Send the requests at once, since a batch is cheaper, and return the response bodies."""

    def post(request):
        route = "/v1/chat/completions" if "messages" in request else "/v1/completions"
        greedy = {"temperature": 0, "max_tokens": MAX_TOKENS, "return_token_ids": True}
        response = http.post(route, json=greedy | request)
        assert response.is_success, response.text
        return response.json()

    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(post, requests))


def collect_portable_responses(server):
    bodies = post_all(server.http, PORTABLE_REQUESTS)
    message = bodies[0]["choices"][0]["message"]
    for name in ("reasoning", "reasoning_content"):  # only dyn strips the newlines around it
        message[name] = message[name].strip()
    return [(body["choices"], body["usage"]["prompt_tokens"]) for body in bodies]


def collect_vllm_responses(http):
    return [
        {
            "token_ids": choice["token_ids"],
            "text": choice["text"] if "text" in choice else choice["message"]["content"],
            "finish_reason": choice["finish_reason"],
            "prompt_tokens": body["usage"]["prompt_tokens"],
        }
        for body in post_all(http, VLLM_REQUESTS)
        for choice in body["choices"]
    ]


def collect_logprobs(server):
    """Return a completion's prompt and output logprobs, as one flat dict for `pytest.approx`."""
    fields = {"temperature": 0.5, "top_k": 1, "max_tokens": 3, "logprobs": 2, "prompt_logprobs": 1}
    (choice,) = server.complete("The capital of France", **fields).json()["choices"]
    output = {
        ("output", n, token): value
        for n, top in enumerate(choice["logprobs"]["top_logprobs"])
        for token, value in top.items()
    }
    return output | {
        ("prompt", n, entry["decoded_token"], entry["rank"]): entry["logprob"]
        for n, position in enumerate(choice["prompt_logprobs"][1:])
        for entry in position.values()
    }


def check_follow_ups_find_their_prefix(server, cache_salt=None):
    """Start a chat on each worker, and check that the router sends its follow-ups there."""
    workers = [worker["id"] for worker in server.workers()]
    for worker, topic in zip(reversed(workers), ("A fox", "The moon"), strict=False):
        opening = [say("user", f"{topic} is the topic. " * 17)]  # over three blocks of 32 tokens
        blocks = server.total("cached_blocks")
        server.chat(opening, max_tokens=1, cache_salt=cache_salt, dyn={"worker": worker})
        wait_until(lambda: server.total("cached_blocks") >= blocks + 3)  # noqa: B023
        follow_up = [*opening, say("assistant", "Yes."), *HELLO]
        for _ in range(2):
            response = server.chat(follow_up, max_tokens=1, cache_salt=cache_salt)
            assert response.headers["x-dyn-worker"] == worker
            assert int(response.headers["x-dyn-expected-cached-tokens"]) >= 96
            assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 96


@pytest.fixture(scope="module")
def from_transformers():
    """The responses and logprobs of the transformers backend."""
    with TRANSFORMERS.serve(model_dir(weights=True), "--chat-template", TEMPLATE) as server:
        return {
            "responses": collect_portable_responses(server),
            "logprobs": collect_logprobs(server),
        }


@pytest.fixture(scope="module")
def from_vllm_serve():
    """The responses of plain `vllm serve`."""
    with tempfile.TemporaryDirectory(prefix="t-") as directory:  # short, for the socket's path
        socket_path, log = f"{directory}/http", Path(directory, "log")
        command = [
            *(VLLM.fork_server.python, "-m", "vllm.entrypoints.cli.main", "serve"),
            *(model_dir(weights=True), *VLLM.flags, "--served-model-name", MODEL),
            *("--max-model-len", "2048", "--chat-template", TEMPLATE, "--uds", socket_path),
        ]
        transport = httpx.HTTPTransport(uds=socket_path)
        with (
            log.open("wb") as output,
            subprocess.Popen(
                command, env=environment(**VLLM.env), stdout=output, stderr=output
            ) as vllm,
            httpx.Client(base_url="http://localhost", transport=transport, timeout=300) as http,
        ):
            try:
                wait_until(
                    lambda: "startup complete" in log.read_text() or vllm.poll() is not None, 500
                )
                assert vllm.poll() is None, log.read_text()
                return collect_vllm_responses(http)
            finally:
                vllm.kill()
                VLLM.fork_server.wait_until_idle()


class ServingTests:
    """The tests for every configuration. A subclass provides the `server` fixture."""

    processors: str
    grammar_backend: str
    has_llguidance = True

    def test_the_expected_processors_run(self, server):
        assert server.stages() == (self.processors, self.processors)

    def test_responses_equal_those_of_transformers(self, server, from_transformers):
        assert collect_portable_responses(server) == from_transformers["responses"]

    def test_logprobs_equal_those_of_transformers(self, server, from_transformers):
        assert collect_logprobs(server) == pytest.approx(from_transformers["logprobs"], abs=0.01)

    def test_a_follow_up_goes_to_the_worker_that_cached_its_prefix(self, server):
        check_follow_ups_find_their_prefix(server)

    def test_a_grammar_leaves_the_reasoning_unconstrained(self, server):
        check_reasoning_is_unconstrained(server, self.grammar_backend)

    def test_every_kind_of_constraint_is_enforced(self, server):
        check_constraint_kinds(server, self.grammar_backend)

    def test_an_answer_follows_a_thinking_budget(self, server):
        check_thinking_budget(server, self.grammar_backend)

    def test_banned_tokens_are_not_generated(self, server):
        check_banned_tokens(server, bans_phrases=server.workers()[0]["engine"]["backend"] == "vllm")

    def test_stop_conditions_work_beside_a_grammar(self, server):
        check_stops_beside_a_grammar(server, self.grammar_backend)

    def test_json_whitespace_is_limited(self, server):
        check_whitespace_is_limited(server, self.grammar_backend)

    def test_a_schema_that_needs_llguidance_is_enforced_or_rejected(self, server):
        body = server.chat(**THINKING_OFF, **json_schema(NEEDS_LLGUIDANCE)).json()
        if self.has_llguidance:
            assert body["choices"][0]["message"]["content"] in ('"a"', '"aa"')
        else:
            assert "maxLength and pattern" in body["error"]["message"]
        assert server.chat(max_tokens=2).is_success


class TestVllmExampleConfig(ServingTests):
    processors, grammar_backend = "dyn", "llguidance"

    @pytest.fixture(scope="class")
    @staticmethod
    def server(from_transformers, from_vllm_serve):  # so that those have ended before this starts
        config = ROOT / "configs/vllm.yaml"
        with VLLM.serve(MODEL, "--config", config, "--chat-template", TEMPLATE) as server:
            yield server

    def test_the_flags_reach_the_engine(self, server):
        engines = [worker["engine"] for worker in server.workers()]
        assert [(e["block_size"], e["context_length"]) for e in engines] == [(32, 2048)] * 2

    def test_responses_equal_those_of_vllm_serve(self, server, from_vllm_serve):
        assert collect_vllm_responses(server.http) == from_vllm_serve

    def test_the_openai_client_streams(self, server, from_vllm_serve):
        with server.openai() as client:
            chunks = client.chat.completions.create(
                model=MODEL, messages=FRANCE, stream=True, temperature=0, max_tokens=MAX_TOKENS
            )
            pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
        assert len(pieces) > 2
        assert "".join(pieces) == from_vllm_serve[0]["text"]

    def test_a_salted_follow_up_goes_to_the_worker_that_cached_its_prefix(self, server):
        check_follow_ups_find_their_prefix(server, cache_salt="tenant")

    @pytest.mark.parametrize(
        ("field", "value"),
        [
            ("logit_bias", dict.fromkeys(range(1025), 1)),
            ("allowed_token_ids", list(range(1025))),
            ("bad_words", ["1" * 1000, "2" * 1000]),
        ],
        ids=["logit_bias", "allowed_token_ids", "bad_words"],
    )
    def test_a_field_that_would_kill_the_engine_or_be_ignored_is_rejected(
        self, server, field, value
    ):
        assert server.complete("a", **{field: value}).json()["error"]["param"] == field

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_client_that_disconnects_aborts_its_request_in_the_engine(self, server, stream):
        with server.unread_request(messages=HELLO, ignore_eos=True, stream=stream):
            wait_until(lambda: server.total("engine_running"))
        server.wait_until_idle()

    def test_a_stream_survives_the_death_of_an_engine_core_and_then_of_a_worker(self, server):
        question, first_worker = [say("user", "Ice is the topic. " * 40)], server.workers()[0]
        pinned = {"dyn": {"worker": first_worker["id"]}}
        fields = {"temperature": 0, "ignore_eos": True, "max_tokens": 70}
        fields["stream_options"] = {"include_usage": True}
        # This request also caches the prompt on the first worker, so the stream is routed there.
        expected = server.chat(question, **fields, **pinned).json()
        with server.stream(question, **fields) as events:
            start = [next(events) for _ in range(5)]
            kill_engine_core(first_worker)
            start += [next(events) for _ in range(20)]
            server.signal_busy_worker()
            *rest, usage, _ = events
        assert join_text(start + rest) == expected["choices"][0]["message"]["content"]
        assert usage["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
        assert server.model()["moves"]["crash"] == 2


class TestVllmProcessors(ServingTests):
    processors, grammar_backend = "engine", "xgrammar"

    @pytest.fixture(scope="class")
    @staticmethod
    def server(from_transformers):
        flags = (*ENGINE_PROCESSORS, "--chat-template", TEMPLATE, "--max-model-len", 1024)
        with VLLM.serve(model_dir(weights=True), "--dyn-workers", 2, *flags) as server:
            yield server


class TestSglangExampleConfig(ServingTests):
    processors, grammar_backend = "dyn", "llguidance"

    @pytest.fixture(scope="class")
    @staticmethod
    def server(from_transformers):
        config = ROOT / "configs/sglang.yaml"
        with SGLANG.serve(MODEL, "--config", config, "--chat-template", TEMPLATE) as server:
            yield server

    def test_the_flags_reach_the_engine_and_the_context_leaves_two_pages_free(self, server):
        engines = [worker["engine"] for worker in server.workers()]
        assert [(e["block_size"], e["context_length"]) for e in engines] == [(32, 2048 - 65)] * 2

    @pytest.mark.parametrize(("field", "value"), [("repetition_penalty", 3)])
    def test_an_unsupported_value_is_rejected_naming_field_and_backend(self, server, field, value):
        error = server.complete("a", stream=True, **{field: value}).json()["error"]
        assert error["param"] == field
        assert "sglang" in error["message"]

    def test_a_clients_request_id_need_not_be_unique(self, server):
        headers = {"x-request-id": "same"}
        body = {"prompt": "a", "ignore_eos": True, "max_tokens": 2, "dyn": {"worker": "worker-0"}}
        long = body | {"stream": True, "max_tokens": 500}
        with server.http.stream("POST", "/v1/completions", json=long, headers=headers):
            assert server.http.post("/v1/completions", json=body, headers=headers).is_success

    def test_a_client_that_disconnects_aborts_its_request_in_the_engine(self, server):
        with server.stream(HELLO, after=3, ignore_eos=True):
            wait_until(lambda: server.total("engine_running"))
        server.wait_until_idle()


class TestSglangProcessors(ServingTests):
    processors, grammar_backend = "engine", "xgrammar"
    has_llguidance = False  # SGLang loads only one grammar backend

    @pytest.fixture(scope="class")
    @staticmethod
    def server(from_transformers):
        flags = (*ENGINE_PROCESSORS, "--chat-template", TEMPLATE, "--context-length", 1024)
        flags += ("--dyn-grammar-backend", "xgrammar")
        with SGLANG.serve(model_dir(weights=True), "--dyn-workers", 2, *flags) as server:
            yield server
