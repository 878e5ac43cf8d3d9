"""OpenAI's chat completions, completions and models, and vLLM's tokenizer routes."""

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.core.request import Sampling
from dyn_cli.frontend.protocols.openai.request import ChatBody
from tests.support.chats import script
from tests.support.server import HELLO, join_text

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def client(sim):
    with sim.openai() as client:
        yield client


def test_models_lists_every_served_name(client):
    assert [model.id for model in client.models.list()] == ["red", "blue"]
    assert client.models.retrieve("blue").max_model_len == 1024


def test_streamed_and_whole_chat_agree(client):
    request = {"model": "blue", "messages": HELLO, "max_completion_tokens": 10}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        *chunks, last = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert (whole.model, chunks[0].choices[0].delta.role) == ("blue", "assistant")
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 10


def test_streamed_and_whole_completions_agree(client):
    whole = client.completions.create(model="red", prompt="Once")
    chunks = list(client.completions.create(model="red", prompt="Once", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert whole.usage.completion_tokens == 16
    assert all(chunk.usage is None for chunk in chunks)


def test_prompt_lists_and_n_give_one_choice_each(sim):
    body = sim.complete([[5, 6], [7]], n=2, max_tokens=3).json()
    alone = [sim.complete(ids, max_tokens=3).json()["choices"][0]["text"] for ids in ([5, 6], [7])]
    assert [(c["index"], c["text"]) for c in body["choices"]] == [
        (n, alone[n // 2]) for n in range(4)
    ]
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (3, 12)


def test_five_stop_strings_work_streamed_and_whole(sim):
    fields = {"stop": ["v", "w", "x", "y", "END"], **script("go END more")}
    with sim.stream(**fields) as events:
        assert join_text(events) == "go "
    (choice,) = sim.chat(**fields).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("go ", "stop")


def test_a_response_may_fill_the_context_and_no_more(sim):
    body = sim.complete([5] * 1023, max_tokens=None).json()
    assert (body["usage"]["total_tokens"], body["choices"][0]["finish_reason"]) == (1024, "length")
    assert sim.chat(ignore_eos=True).json()["usage"]["total_tokens"] == 1024


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("tokens", "max_tokens"), [(1025, None), (1024, None), (1000, 25)])
def test_one_token_over_the_limit_is_a_400_before_any_streaming(client, stream, tokens, max_tokens):
    with pytest.raises(openai.BadRequestError, match=f"has {tokens} tokens.* 1024 tokens"):
        client.completions.create(
            model="red", prompt=[5] * tokens, max_tokens=max_tokens, stream=stream
        )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 3}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"n": 2000}, "n"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"stop_token_ids": [*range(101)]}, "stop_token_ids"),
        ({"n": 64, "logprobs": True, "top_logprobs": 20}, "logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"echo": True}, "echo"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
        ({"dyn": {"worker": "worker-9"}}, "dyn.worker"),
        ({"dyn": {"dp_rank": 2}}, "dyn.dp_rank"),
        ({"dyn": {"vllm": {}}}, "dyn.vllm"),
        ({"dyn": {"sim": {"tokens_per_step": 0}}}, "dyn.sim"),
    ],
)
def test_a_clients_mistake_is_a_400_that_names_the_field(sim, fields, param):
    response = sim.chat(stream=True, **fields)
    assert response.status_code == 400
    error = response.json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


@pytest.mark.parametrize("prompt", ["", [], [49152], [-1], [1, "a"], None])
def test_an_invalid_prompt_is_a_400(sim, prompt):
    response = sim.complete(prompt)
    assert response.status_code == 400
    assert "prompt" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b"[" * 10**5,
    ],
    ids=lambda body: repr(body[:16]),
)
def test_an_invalid_body_is_a_400(sim, body):
    assert sim.http.post("/v1/completions", content=body).status_code == 400


@pytest.mark.parametrize("route", ["/v1/completions", "/tokenize"])
def test_a_far_too_long_prompt_is_rejected_before_all_of_it_is_tokenized(sim, route):
    response = sim.http.post(route, json={"prompt": "word " * 10**6})
    assert response.status_code == 400
    assert "The prompt has more than" in response.json()["error"]["message"]


def test_an_oversized_body_is_a_413(sim):
    assert sim.http.post("/v1/completions", content=b" " * (2**25 + 1)).status_code == 413


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "1", "sim"]), inner)
    ),
    max_leaves=4,
)
FIELDS = sorted({*ChatBody.__struct_fields__, *Sampling.__struct_fields__} - {"n"})


@given(st.dictionaries(st.sampled_from(FIELDS), JSON, max_size=2))
def test_no_body_gives_a_500(sim, fields):
    assert sim.chat(**{"max_tokens": 1} | fields).status_code in (200, 400, 404)


def test_nulls_neutral_values_and_unknown_fields_are_accepted(sim):
    fields = {"temperature": None, "top_k": -1, "logprobs": False, "tools": [], "trace_tag": 1}
    assert [sim.chat(max_tokens=1, **fields).status_code for _ in range(2)] == [200, 200]
    sim.wait_for_log("unknown field 'trace_tag'")
    assert sim.log.count("trace_tag") == 1


def test_an_unknown_model_is_a_404_that_lists_the_known(client):
    with pytest.raises(openai.NotFoundError, match="red, blue"):
        client.chat.completions.create(model="green", messages=HELLO)


@pytest.mark.parametrize(
    ("path", "status", "fix"),
    [("/v1/moderations", 404, "POST /v1/chat/completions"), ("/v1/completions", 405, "Use POST")],
)
def test_an_unknown_route_has_an_openai_error_too(sim, path, status, fix):
    response = sim.http.get(path)
    assert response.status_code == status
    assert fix in response.json()["error"]["message"]


def test_tokenize_shows_the_prompt_that_the_engine_gets(sim):
    body = sim.http.post("/tokenize", json={"messages": HELLO}).json()
    assert body["count"] == len(body["tokens"]) == sim.chat().json()["usage"]["prompt_tokens"]
    prompt = sim.http.post("/detokenize", json={"tokens": body["tokens"]}).json()["prompt"]
    assert prompt.endswith("<|im_start|>user\nHello!<|im_end|>\n<|im_start|>assistant\n")
    assert sim.http.post("/tokenize", json={"prompt": prompt}).json() == body


def test_a_usable_request_id_is_kept(sim):
    def send_with_id(offered):
        headers = {"x-request-id": offered}
        return sim.http.post("/v1/completions", json={"prompt": "a"}, headers=headers)

    kept = send_with_id("job-7")
    assert (kept.headers["x-request-id"], kept.json()["id"]) == ("job-7", "cmpl-job-7")
    assert send_with_id("two words").headers["x-request-id"].isalnum()
