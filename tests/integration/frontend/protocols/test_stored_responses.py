"""Stored responses and `truncation: auto`, checked by the prompt that reaches the engine."""

import openai
import pytest

from tests.support.chats import WEATHER, hermes, say, script
from tests.support.in_process import InProcessServer
from tests.support.openapi import check
from tests.support.server import read_typed_events

TOOLS = [{"type": "function", **WEATHER["function"]}]
CALL = f"<think>Hm.</think>Wait.{hermes('get_weather', city='Oslo')}"
CONTEXT_LENGTH = 512


@pytest.fixture(scope="module")
def server(agent_card):
    flags = ("--api-key", "unused", "other", "--dyn-response-store-size", "1MiB")
    engine_flags = ("--step-ms", 0, "--max-model-len", CONTEXT_LENGTH)
    with InProcessServer(agent_card, *flags, engine_flags=engine_flags) as server:
        server.http.headers["x-api-key"] = "unused"
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.openai() as client:
        yield client


def create(server, reply="Fine.", **fields):
    response = server.http.post("/v1/responses", json=fields | script(reply))
    if fields.get("stream"):
        return read_typed_events(response)[-1]["response"]
    assert response.status_code == 200, response.text
    return response.json()


def build_result(response, output="Snow."):
    call_id = response["output"][-1]["call_id"]
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def list_texts(client, response):
    """Return the text of each message that the model saw, and the type of each other item."""
    items = client.responses.input_items.list(response["id"], order="asc", limit=3)
    return [item.content[0].text if item.type == "message" else item.type for item in items]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_stored_by_default_until_it_is_deleted(server, client, stream):
    response = create(server, CALL, input="Weather?", tools=TOOLS, stream=stream)
    stored = server.http.get(f"/v1/responses/{response['id']}").json()
    assert (check(stored, "Response"), stored["store"]) == (response, True)
    client.responses.delete(response["id"])
    for request in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match=response["id"]):
            request(response["id"])


def test_ids_do_not_come_from_the_client(server):
    body, headers = {"input": "Hi", **script("A")}, {"x-request-id": "same"}
    first, second = (server.http.post("/v1/responses", json=body, headers=headers) for _ in "12")
    assert first.json()["id"] != second.json()["id"]
    assert "same" not in first.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_chain_has_the_prompt_of_the_whole_conversation(server, prompts, stream):
    first = create(server, CALL, input="Weather?", instructions="Old.", tools=TOOLS, stream=stream)
    result = build_result(first)
    second = create(server, "Cold.", input=[result], previous_response_id=first["id"])
    third = create(server, input="Thanks.", instructions="New.", previous_response_id=second["id"])
    assert third["previous_response_id"] == second["id"]
    assert prompts[-1] == (
        "<|im_start|>system\nNew.<|im_end|>\n<|im_start|>user\nWeather?<|im_end|>\n"
        f"<|im_start|>assistant\n{CALL}<|im_end|>\n<|im_start|>tool\nSnow.<|im_end|>\n"
        "<|im_start|>assistant\nCold.<|im_end|>\n<|im_start|>user\nThanks.<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    body = {"input": "Thanks.", "instructions": "New.", "previous_response_id": second["id"]}
    count = server.http.post("/v1/responses/input_tokens", json=body).json()
    assert count["input_tokens"] == third["usage"]["input_tokens"]


def test_a_conversation_can_branch_and_outlives_its_first_response(server, client):
    root = create(server, "B", input="A")
    left, right = (create(server, "X", input=t, previous_response_id=root["id"]) for t in "LR")
    client.responses.delete(root["id"])
    assert list_texts(client, left) == ["A", "B", "L"]
    last = create(server, input="Z", previous_response_id=right["id"])
    assert list_texts(client, last) == ["A", "B", "R", "X", "Z"]


def test_input_items_match_the_schema_and_are_newest_first(server):
    first = create(server, CALL, input=[say("developer", "Go."), say("user", "Hi")], tools=TOOLS)
    items = [build_result(first), say("assistant", "Cold."), say("user", "Oh.")]
    second = create(server, input=items, previous_response_id=first["id"])
    url = f"/v1/responses/{second['id']}/input_items"
    page = check(server.http.get(url).json(), "ResponseItemList")
    assert [item.get("role", item["type"]) for item in page["data"]] == [
        *("user", "assistant", "function_call_output", "function_call"),
        *("assistant", "reasoning", "user", "developer"),
    ]
    for name, value in (("limit", 0), ("limit", "x"), ("order", "up"), ("after", "msg_0")):
        assert server.http.get(url, params={name: value}).json()["error"]["param"] == name


@pytest.mark.parametrize(
    "shorten",
    [
        lambda item: {"type": "item_reference", "id": item["id"]},
        lambda item: {"id": item["id"]},
        lambda item: item | {"content": None} if item["type"] == "reasoning" else item,
    ],
)
def test_an_item_may_be_sent_as_its_id(server, prompts, shorten):
    first = create(server, CALL, input="Weather?", tools=TOOLS)
    create(server, input=[say("user", "Hi"), *map(shorten, first["output"]), build_result(first)])
    assert f"assistant\n{CALL}<|im_end|>" in prompts[-1]


def test_encrypted_content_alone_returns_the_reasoning_without_a_store(server, prompts):
    fields = {"store": False, "include": ["reasoning.encrypted_content"], "stream": True}
    first = create(server, "<think>Hm, 雪.</think>Yes.", input="Hi", **fields)
    hidden = first["output"][0] | {"content": None}
    create(server, input=[say("user", "Hi"), hidden, first["output"][1], say("user", "Why?")])
    assert "<think>Hm, 雪.</think>Yes." in prompts[-1]
    foreign = hidden | {"encrypted_content": "gAAAAB", "summary": [{"type": "text", "text": "S."}]}
    create(server, input=[say("user", "Hi"), foreign, first["output"][1], say("user", "Why?")])
    assert "<think>S.</think>Yes." in prompts[-1]


def test_store_false_keeps_nothing(server, client):
    response = create(server, input="Hi", store=False)
    assert response["store"] is False
    with pytest.raises(openai.BadRequestError) as rejected:
        client.responses.create(model="", input="Hi", previous_response_id=response["id"])
    assert rejected.value.code == "previous_response_not_found"


def test_another_api_key_cannot_reach_a_response(server, client):
    response = create(server, input="Secret.")
    other, response_id = client.with_options(api_key="other").responses, response["id"]
    for request in (other.retrieve, other.delete, other.input_items.list):
        with pytest.raises(openai.NotFoundError):
            request(response_id)
    reference = [{"type": "item_reference", "id": response["output"][0]["id"]}]
    for fields in ({"previous_response_id": response_id, "input": "Hi"}, {"input": reference}):
        with pytest.raises(openai.BadRequestError, match="not found"):
            other.create(model="", **fields)
    assert client.responses.retrieve(response_id).output_text == "Fine."


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_does_not_fit_the_store_is_delivered_and_says_so(server, stream):
    picture = {"type": "input_image", "image_url": "x" * 2**20}
    items = [say("user", [picture]), say("assistant", "A cat."), say("user", "Oh.")]
    response = create(server, input=items, stream=stream)
    assert (response["status"], response["store"]) == ("completed", False)
    assert "does not fit in --dyn-response-store-size" in server.log


def test_a_server_without_a_store_rejects_only_an_explicit_store(agent_card):
    with InProcessServer(agent_card, "--dyn-response-store-size", 0) as server:
        assert create(server, input="Hi")["store"] is False
        error = server.http.post("/v1/responses", json={"input": "Hi", "store": True}).json()
    assert "--dyn-response-store-size" in error["error"]["message"]


def test_a_wrong_method_lists_both_right_ones(server):
    assert server.http.put("/v1/responses/resp_1").headers["allow"] == "DELETE, GET, HEAD"


@pytest.mark.parametrize("is_chained", [True, False])
def test_truncation_keeps_the_newest_turns_and_mostly_the_same_prefix(server, prompts, is_chained):
    history, previous_id = [say("developer", "Be brief.")], None
    for turn in range(60):
        question = say("user", f"Question {turn}?")
        items = [question] if previous_id else [*history, question]
        response = create(
            server,
            f"Answer {turn}.",
            input=items,
            previous_response_id=previous_id,
            truncation="auto",
        )
        history += [question, say("assistant", f"Answer {turn}.")]
        previous_id = response["id"] if is_chained else None
        assert response["usage"]["input_tokens"] <= CONTEXT_LENGTH * 7 / 8
    assert response["usage"]["input_tokens"] > CONTEXT_LENGTH / 2
    head, *turns, tail = prompts[-1].split("<|im_end|>\n")
    assert (head, tail) == ("<|im_start|>system\nBe brief.", "<|im_start|>assistant\n")
    kept = history[-1 - len(turns) : -1]
    assert turns == [f"<|im_start|>{message['role']}\n{message['content']}" for message in kept]
    assert kept[0]["role"] == "user"
    assert len({prompt.split("?")[0] for prompt in prompts[-30:]}) <= 15
    too_long = server.http.post("/v1/responses", json={"input": history}).json()
    assert too_long["error"]["code"] == "context_length_exceeded"


def test_truncation_keeps_the_task_and_each_calls_result(server, client):
    items = [say("user", "The task.")]
    for turn in range(20):
        ids = [f"{turn}a", f"{turn}b"]
        items += [{"type": "function_call", "call_id": n, "name": "f"} for n in ids]
        items += [{"type": "function_call_output", "call_id": n, "output": n} for n in ids]
    response = create(server, input=items, truncation="auto", max_output_tokens=200)
    assert response["usage"]["input_tokens"] <= CONTEXT_LENGTH - 200
    task, *kept = client.responses.input_items.list(response["id"], order="asc")
    assert (task.content[0].text, len(kept) % 4) == ("The task.", 0)
    assert [item.call_id for item in kept] == [item["call_id"] for item in items[-len(kept) :]]


def test_truncation_never_cuts_the_latest_message(server):
    body = {"input": [say("user", "Hi"), say("user", "word " * 600)], "truncation": "auto"}
    error = server.http.post("/v1/responses", json=body).json()["error"]
    assert error["code"] == "context_length_exceeded"
