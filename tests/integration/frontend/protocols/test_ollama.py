"""Ollama's API on sim, through the `ollama` Python client."""

import json
import math
from contextlib import contextmanager

import httpx
import ollama
import pytest

from dyn_cli.worker.runner import RequestRunner
from tests.support.chats import CLOCK, TOOL_TEMPLATE, WEATHER, hermes, say, script
from tests.support.constraints import Owner
from tests.support.conversations import CHAT, OLLAMA_CHAT
from tests.support.in_process import InProcessServer
from tests.support.media import draw_disc, encode_image, image_part, make_media_model
from tests.support.models import EMBEDDER, download_model
from tests.support.server import HELLO, Server

THOUGHTFUL = "<think>Hm.</think>Snow 雪🦊."


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ollama")
    sampling = {"override-generation-config": '{"temperature": 0.5, "repetition_penalty": 1.1}'}
    models = {
        "agent": {"model": str(model), "chat-template": TOOL_TEMPLATE, **sampling},
        "vision:1b": {"model": str(make_media_model(directory / "vision"))},
        "embedder": {"model": str(download_model(EMBEDDER, weights=False)), "max-model-len": 64},
        "idle": {"model": str(model), "dyn-workers": "0..1"},
    }
    pools = [
        {"name": f"p{n}", "served-model-name": name, **pool}
        for n, (name, pool) in enumerate(models.items())
    ]
    config = {"backend": "sim", "step-ms": 0, "max-model-len": 512, "pools": pools}
    (directory / "dyn.yaml").write_text(json.dumps(config))
    with Server("--config", directory / "dyn.yaml") as running:
        yield running.ready()
        assert "Traceback" not in running.log


@contextmanager
def connect(server, reply=None, **options):
    """Yield a client. It takes no extra fields, so a hook adds the one that dictates `reply`."""

    def add_reply(request):
        body = json.loads(request.content) | script(reply)
        return httpx.Request(request.method, request.url, json=body)

    with ollama.Client(server.url, trust_env=False, auth=reply and add_reply, **options) as client:
        yield client


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def get_text(response):
    return response.json()["choices"][0]["message"]["content"]


def list_calls(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


def test_a_conversation_with_tools_gets_the_same_response_as_in_openais_api(server, client):
    """The `sim` engine's words depend only on the prompt's token ids."""
    expected = server.chat(**CHAT)
    response = client.chat("agent", **OLLAMA_CHAT)
    assert (response.message.content, response.done_reason) == (get_text(expected), "stop")
    usage = expected.json()["usage"]
    assert response.prompt_eval_count == usage["prompt_tokens"]
    assert response.eval_count == usage["completion_tokens"]
    assert response.total_duration >= response.prompt_eval_duration > 0


def test_a_stream_is_json_lines_of_which_only_the_last_is_done(server, client):
    *pieces, last = client.chat("agent:latest", HELLO, stream=True, options={"num_predict": 5})
    assert "".join(p.message.content for p in pieces) == get_text(server.chat(max_tokens=5))
    assert not any(piece.done for piece in pieces)
    assert (last.done, last.done_reason, last.eval_count) == (True, "length", 5)
    by_default = server.http.post("/api/chat", json={"messages": HELLO})
    assert by_default.headers["content-type"] == "application/x-ndjson"


def test_generate_applies_the_chat_template_unless_it_is_raw(server, client):
    options, messages = {"num_predict": 5}, [say("system", "Be brief."), say("user", "Hi")]
    pieces = client.generate("agent", "Hi", system="Be brief.", options=options, stream=True)
    assert "".join(p.response for p in pieces) == get_text(server.chat(messages, max_tokens=5))
    raw = client.generate("agent", "Hi", raw=True, options=options)
    assert raw.response == server.complete("Hi", max_tokens=5).json()["choices"][0]["text"]


def test_a_final_assistant_message_is_continued(server, client):
    messages = [*HELLO, say("assistant", "Well,")]
    expected = server.chat(messages, continue_final_message=True, add_generation_prompt=False)
    assert client.chat("agent", messages).message.content == get_text(expected)


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_arrive_whole_with_their_arguments_as_objects(server, stream):
    reply = "Wait." + hermes("get_weather", city="雪", days=2) + hermes("get_time")
    with connect(server, reply) as client:
        response = client.chat("agent", HELLO, tools=[WEATHER, CLOCK], stream=stream)
        messages = [piece.message for piece in (response if stream else [response])]
    assert "".join(message.content for message in messages) == "Wait."
    calls = [call for message in messages for call in list_calls(message)]
    assert calls == [("get_weather", {"city": "雪", "days": 2}), ("get_time", {})]


def test_a_call_that_is_cut_short_does_not_break_the_client(server):
    with connect(server, hermes("get_weather", city="Oslo " * 30)) as client:
        response = client.chat("agent", HELLO, tools=[WEATHER], options={"num_predict": 30})
    assert (response.done_reason, response.message.tool_calls) == ("length", None)
    assert "get_weather" in response.message.content


def test_thinking_is_kept_apart_from_the_content(server):
    with connect(server, THOUGHTFUL) as client:
        message = client.chat("agent", HELLO, think=True).message
        pieces = list(client.generate("agent", "Hi", think="high", stream=True))
    assert (message.thinking, message.content) == ("Hm.", "Snow 雪🦊.")
    assert "".join(piece.thinking or "" for piece in pieces) == "Hm."
    assert "".join(piece.response for piece in pieces) == "Snow 雪🦊."


def test_a_format_constrains_the_content(client):
    owner = client.chat("agent", HELLO, format=Owner.model_json_schema(), think=False)
    assert isinstance(Owner.model_validate_json(owner.message.content), Owner)
    assert isinstance(json.loads(client.generate("agent", "Hi", format="json").response), dict)


def test_logprobs_equal_those_of_openais_api(server, client):
    response = server.chat(max_tokens=3, logprobs=True, top_logprobs=2)
    expected = response.json()["choices"][0]["logprobs"]["content"]
    fields = {"options": {"num_predict": 3}, "logprobs": True, "top_logprobs": 2}
    streamed = client.chat("agent", HELLO, stream=True, **fields)
    entries = [entry for piece in streamed for entry in piece.logprobs or ()]
    assert entries == client.chat("agent", HELLO, **fields).logprobs
    assert entries == [ollama._types.Logprob(**entry) for entry in expected]


def test_an_image_reaches_the_model_as_in_openais_api(server, client):
    red, blue = (encode_image(draw_disc(color)) for color in ("red", "blue"))
    parts = [image_part("red"), {"type": "text", "text": "Color?"}]
    expected = get_text(server.chat([say("user", parts)], model="vision:1b"))
    chat = client.chat("vision:1b", [say("user", "Color?", images=[red])])
    assert chat.message.content == expected
    assert client.generate("vision:1b", "Color?", images=[red]).response == expected
    assert client.generate("vision:1b", "Color?", images=[blue]).response != expected
    with pytest.raises(ollama.ResponseError, match=r"images\[0\]"):
        client.generate("agent", "Color?", images=[red])


def test_embeddings_equal_those_of_openais_api(server, client):
    texts = ["The cat sat.", "Rain."]
    expected = server.http.post("/v1/embeddings", json={"input": texts}).json()
    vectors = [pytest.approx(entry["embedding"], abs=1e-6) for entry in expected["data"]]
    response = client.embed("embedder", texts)
    assert response.embeddings == vectors
    assert response.prompt_eval_count == expected["usage"]["prompt_tokens"]
    assert client.embeddings("embedder", texts[1]).embedding == vectors[1]
    (short,) = client.embed("embedder", texts[0], dimensions=200).embeddings
    assert (len(short), math.hypot(*short)) == (200, pytest.approx(1))


def test_a_long_text_is_embedded_in_part_unless_truncate_is_off(client):
    assert client.embed("embedder", "cat " * 200).prompt_eval_count == 64
    with pytest.raises(ollama.ResponseError, match="64"):
        client.embed("embedder", "cat " * 200, truncate=False)


def test_each_model_is_listed_with_its_capabilities(client):
    capabilities = {m.model: client.show(m.model).capabilities for m in client.list().models}
    assert capabilities == {
        "agent": ["completion", "tools", "thinking"],
        "vision:1b": ["completion", "vision"],
        "embedder": ["embedding"],
        "idle": ["completion"],
    }
    shown = client.show("agent:latest")
    assert (shown.template, shown.details.family) == (TOOL_TEMPLATE, "llama")
    assert shown.modelinfo["llama.context_length"] == 512
    assert {*shown.parameters.split("\n")} == {
        "num_ctx 512",
        "temperature 0.5",
        "repeat_penalty 1.1",
    }


def test_a_request_without_input_loads_the_model(client):
    assert [model.model for model in client.ps().models] == ["agent", "vision:1b", "embedder"]
    assert client.generate("idle").done_reason == client.chat("idle").done_reason == "load"
    assert {model.model: model.context_length for model in client.ps().models}["idle"] == 512


def test_the_version_has_the_form_that_clients_parse(server):
    version = server.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 9, 0)  # the release that added `think`


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "llama3"}, 404, "Use one of: agent, "),
        ({"model": "embedder"}, 400, "embedder is"),
        ({"model": "vision:1b", "think": True}, 400, "does not support thinking"),
        ({"prompt": "cat " * 600}, 400, "512"),
        ({"options": {"num_ctx": 4096}}, 400, "higher --max-model-len"),
        ({"options": {"mirostat": 2}}, 400, "options.mirostat is not supported"),
        ({"options": {"num_gpu": 1}}, 400, "the backend's own flag"),
        ({"options": {"temprature": 1}}, 400, "The options are temperature, "),
        ({"options": {"repeat_penalty": -1}}, 400, "options.repeat_penalty"),
        ({"options": {"num_predict": "many"}}, 400, "options.num_predict"),
        ({"options": {"repeat_last_n": 32}}, 400, "Set it to -1, or to 0"),
        ({"context": [1, 2]}, 400, "Use /api/chat"),
        ({"suffix": "}"}, 400, "suffix is not supported"),
        ({"raw": True, "system": "Be brief."}, 400, "which raw turns off"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"keep_alive": "soon"}, 400, 'such as "5m"'),
        ({"keep_alive": 0, "prompt": ""}, 400, "Run `dyn unload`"),
        ({"format": {"type": "nothing"}}, 400, "format"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_served_is_rejected_with_its_cause(client, fields, status, message):
    with pytest.raises(ollama.ResponseError) as error:
        list(client.generate(**{"model": "agent", "prompt": "Hi", "stream": True} | fields))
    assert error.value.status_code == status
    assert message in error.value.error


def test_the_routes_that_manage_models_say_what_to_do_instead(client):
    with pytest.raises(ollama.ResponseError, match="Name it in `dyn serve`") as error:
        client.pull("llama3")
    assert error.value.status_code == 404


class TestInProcess:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(agent_card):
        flags = ("--dyn-strict-fields", "--api-key", "k", "--dyn-max-tries", 1)
        engine_flags = ("--step-ms", 1, "--reply-tokens", 5000)
        with InProcessServer(agent_card, *flags, engine_flags=engine_flags) as server:
            yield server

    @pytest.fixture
    def client(self, server):
        with connect(server, headers={"Authorization": "Bearer k"}) as client:
            yield client

    def test_each_option_reaches_the_worker(self, client, monkeypatch):
        requests, run = [], RequestRunner.run

        def record(self, message, *callbacks):
            requests.append(message)
            return run(self, message, *callbacks)

        monkeypatch.setattr(RequestRunner, "run", record)
        same = {"temperature": 0.3, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "seed": 5}
        same |= {"presence_penalty": 0.4, "frequency_penalty": 0.2}
        renamed = {"repeat_penalty": 1.2, "num_predict": 2, "stop": ["END"]}
        client.chat("model", HELLO, options=same | renamed | {"mirostat": 0, "num_ctx": 2048})
        sampling = requests[0].request.sampling
        assert {name: getattr(sampling, name) for name in same} == same
        assert (sampling.repetition_penalty, sampling.max_tokens) == (1.2, 2)
        assert requests[0].request.decoding.stop == ("END",)

    def test_think_false_reaches_the_chat_template(self, client, prompts):
        for think in (False, True):
            client.chat("model", HELLO, think=think, options={"num_predict": 1})
        assert [text.endswith("<think></think>") for text in prompts] == [True, False]

    def test_strict_fields_reject_a_keep_alive_that_has_no_effect(self, client):
        assert client.chat("model", keep_alive=-1).done
        with pytest.raises(ollama.ResponseError, match="keep_alive has no effect"):
            client.chat("model", keep_alive="5m")

    def test_the_ollama_commands_heartbeat_and_empty_fields_are_accepted(self, server):
        key = {"x-api-key": "k"}
        assert server.http.head("/", headers=key).status_code == 200
        body = {"model": "", "name": "model", "system": "", "template": "", "verbose": False}
        assert server.http.post("/api/show", json=body, headers=key).status_code == 200

    def test_a_missing_key_is_rejected(self, server):
        with connect(server) as client, pytest.raises(ollama.ResponseError) as error:
            client.list()
        assert (error.value.status_code, error.value.error[:11]) == (401, "The API key")

    def test_a_lost_worker_ends_the_stream_with_an_error(self, server, client):
        pieces = client.chat("model", HELLO, stream=True)
        next(pieces)
        server.crash_worker()
        with pytest.raises(ollama.ResponseError, match="was lost"):
            list(pieces)
