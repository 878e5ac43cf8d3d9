"""Thinking budgets, and the count of reasoning tokens, in every API."""

import json

import pytest
from msgspec.structs import replace

from dyn_cli.backends.sim import BACKEND as SIM
from dyn_cli.processing.postprocessor import default_postprocessor
from tests.support.chats import PONDERING_TEMPLATE, WEATHER, hermes, script
from tests.support.constraints import force_tool, json_schema
from tests.support.in_process import InProcessServer
from tests.support.models import read_card
from tests.support.parsing import get_harness
from tests.support.server import HELLO, join_text

PONDER = {"chat_template_kwargs": {"ponder": True}}
THOUGHT = "one two three four five six seven eight nine ten"  # Each word is one token.
REPLY = f"{THOUGHT}</think>\n\nDone."
each_step_size = pytest.mark.parametrize("tokens_per_step", [1, 2, 3, 7, 999])


def count(text):
    return len(get_harness().encode(text))


def read_message(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]


def read_texts(response):
    message = read_message(response)
    return message.get("reasoning"), message["content"]


@pytest.fixture(scope="module")
def pondering_card(model):
    card = read_card(model, chat_template=PONDERING_TEMPLATE)
    return replace(card, tool_parser="hermes", reasoning_parser="qwen3")


class TestThinkTags:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(pondering_card):
        with InProcessServer(pondering_card) as server:
            yield server

    @each_step_size
    def test_the_reasoning_is_closed_at_the_budget(self, server, tokens_per_step):
        reply = script(REPLY, tokens_per_step=tokens_per_step)
        response = server.chat(thinking_token_budget=3, logprobs=True, **PONDER, **reply)
        assert read_texts(response) == ("one two three", "Done.")
        body = response.json()
        entries = body["choices"][0]["logprobs"]["content"]
        assert "".join(entry["token"] for entry in entries) == "one two three</think>\n\nDone."
        forced = [entry["token"] for entry in entries if entry["logprob"] == 0]
        assert "".join(forced) == "</think>"
        assert body["usage"]["completion_tokens"] == len(entries)
        assert body["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}

    def test_a_model_that_would_never_stop_thinking_answers(self, server):
        fields = {"max_tokens": 60, "return_token_ids": True, **PONDER}
        unlimited = server.chat(**fields).json()["choices"][0]
        body = server.chat(thinking_token_budget=16, **fields).json()
        (choice,), closing = body["choices"], get_harness().encode("</think>")
        assert choice["token_ids"][: 16 + len(closing)] == unlimited["token_ids"][:16] + closing
        assert len(choice["message"]["content"].split()) == 60 - 16 - len(closing)
        assert (choice["finish_reason"], body["usage"]["completion_tokens"]) == ("length", 60)

    @pytest.mark.parametrize(
        ("reply", "budget", "expected"),
        [
            (f"<think>{REPLY}", 2, ("one two", "Done.")),
            (f"<think>{REPLY}", 0, (None, "Done.")),
            (f"<think>{REPLY}", -1, (THOUGHT, "Done.")),
            *((f"<think>{REPLY}", budget, (THOUGHT, "Done.")) for budget in (10, 11, 12, 50)),
            (f"Write <think> {THOUGHT}", 2, (None, f"Write <think> {THOUGHT}")),
            ("<think>雪雪</think>Done.", 1, ("雪", "Done.")),  # The character has several tokens.
        ],
    )
    def test_only_reasoning_over_the_budget_is_cut(self, server, reply, budget, expected):
        assert read_texts(server.chat(thinking_token_budget=budget, **script(reply))) == expected

    def test_the_usage_is_that_of_the_clients_prompt(self, server):
        fields = {"cache_salt": "new", "max_tokens": 60, "prompt_logprobs": 0, **PONDER}
        body = server.chat(thinking_token_budget=40, **fields).json()
        assert body["usage"]["prompt_tokens"] == len(body["prompt_logprobs"])
        assert body["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}

    @pytest.mark.parametrize(
        "fields",
        [
            {"thinking_budget": 3},
            {"thinking_budget_tokens": 3},
            {"reasoning_budget": 3},
            {"reasoning_budget_tokens": 3},
            {"max_thinking_tokens": 3},
            {"nvext": {"max_thinking_tokens": 3}},
            {"thinking": {"type": "enabled", "budget_tokens": 3}},
            {"reasoning": {"max_tokens": 3}},
            {
                "custom_params": {"thinking_budget": 3},
                "custom_logit_processor": json.dumps(
                    {"callable": b"Qwen3ThinkingBudgetLogitProcessor".hex()}
                ),
            },
        ],
    )
    def test_other_servers_names_work(self, server, fields):
        response = server.chat(**fields, **PONDER, **script(REPLY))
        assert read_texts(response) == ("one two three", "Done.")

    def test_a_completion_has_a_budget_if_its_prompt_is_reasoning(self, server):
        fields = {"thinking_token_budget": 2, "max_tokens": 50, **script(REPLY)}
        for prompt, text in ("<think>So", "one two</think>\n\nDone."), ("<think></think>", REPLY):
            assert server.complete(prompt, **fields).json()["choices"][0]["text"] == text

    def test_messages_takes_budget_tokens(self, server):
        thinking = {"type": "enabled", "budget_tokens": 3}
        body = {"messages": HELLO, "max_tokens": 50, "thinking": thinking, **script(REPLY)}
        thought, answer = server.http.post("/v1/messages", json=body | PONDER).json()["content"]
        assert (thought["thinking"], answer["text"]) == ("one two three", "Done.")

    @pytest.mark.parametrize(
        "fields", [{"thinking_token_budget": 3}, {"reasoning": {"max_tokens": 3}}]
    )
    def test_responses_takes_a_budget(self, server, fields):
        body = {"input": "Hi", **fields, **PONDER, **script(REPLY)}
        output = server.http.post("/v1/responses", json=body).json()["output"]
        assert [item["content"][0]["text"] for item in output] == ["one two three", "Done."]

    def test_a_call_can_follow(self, server):
        reply = script(f"{THOUGHT}</think>{hermes('get_weather', city='Oslo')}")
        message = read_message(
            server.chat(tools=[WEATHER], thinking_token_budget=1, **PONDER, **reply)
        )
        assert message["reasoning"] == "one"
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}

    @each_step_size
    def test_chat_and_responses_count_the_same_reasoning(self, server, tokens_per_step):
        fields = PONDER | script(REPLY, tokens_per_step=tokens_per_step)
        usage = server.chat(n=2, **fields).json()["usage"]
        assert usage["completion_tokens_details"] == {"reasoning_tokens": 2 * count(THOUGHT)}
        with server.stream(stream_options={"include_usage": True}, **fields) as events:
            *_, last, _ = events
        responses = server.http.post("/v1/responses", json={"input": "Hi", **fields}).json()
        assert (
            last["usage"]["completion_tokens_details"]
            == responses["usage"]["output_tokens_details"]
            == {"reasoning_tokens": count(THOUGHT)}
        )

    @pytest.mark.parametrize(
        "hide", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}]
    )
    def test_hidden_reasoning_is_counted_and_not_sent(self, server, hide):
        fields = {"logprobs": True, "return_token_ids": True, **hide, **PONDER, **script(REPLY)}
        response = server.chat(**fields)
        assert read_texts(response) == (None, "Done.")
        assert response.json()["usage"]["completion_tokens_details"] == {"reasoning_tokens": 10}
        streamed = server.chat(stream=True, **fields)
        for text in (response.text, streamed.text):
            assert "three" not in text
            assert "token_ids" not in text

    def test_responses_can_hide_the_reasoning(self, server):
        body = {"input": "Hi", "include_reasoning": False, "top_logprobs": 1}
        (item,) = server.http.post("/v1/responses", json=body | PONDER | script(REPLY)).json()[
            "output"
        ]
        (part,) = item["content"]
        assert part["text"] == "".join(entry["token"] for entry in part["logprobs"]) == "Done."


@pytest.mark.parametrize("tokens_per_step", [1, 999])
def test_a_constraint_holds_after_the_budget(agent_sim, tokens_per_step):
    fields = {"thinking_token_budget": 4, "dyn": {"sim": {"tokens_per_step": tokens_per_step}}}
    reasoning, content = read_texts(agent_sim.chat(guided_regex="[a-c]{3}!", **fields))
    assert (len(reasoning.split()), len(content), content[-1]) == (4, 4, "!")

    forced = {"tools": [WEATHER], "tool_choice": force_tool("get_weather")}
    message = read_message(agent_sim.chat(**forced, **fields))
    assert len(message["reasoning"].split()) == 4
    assert isinstance(json.loads(message["tool_calls"][0]["function"]["arguments"]), dict)

    fields["dyn"]["sim"]["reply"] = f"<think>{THOUGHT}</think>\n\n7"
    response = agent_sim.chat(**json_schema({"const": 7}), **fields)
    assert read_texts(response) == ("one two three four", "7")


def test_gpt_oss_goes_on_to_its_final_channel_or_to_a_call(card):
    analysis = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
    final = "<|channel|>final<|message|>Done."
    call = '<|channel|>commentary to=functions.get_weather<|message|>{"city": "Oslo"}'
    harmony_card = replace(card, tool_parser="openai", reasoning_parser="openai_gptoss")
    with InProcessServer(harmony_card) as server:
        response = server.chat(thinking_token_budget=2, **script(analysis + final))
        assert read_texts(response) == ("one two", "Done.")
        fields = {"thinking_token_budget": 2, "tools": [WEATHER]}
        message = read_message(server.chat(**fields, **script(analysis + call)))
    assert message["reasoning"] == "one two"
    assert message["tool_calls"][0]["function"]["name"] == "get_weather"


def start_without_resuming(launch):
    """Start sim as an engine that, like vLLM, gets earlier output as part of the prompt."""
    engine = SIM.start(launch)
    engine.info = replace(engine.info, resumes=False)
    return engine


@pytest.mark.parametrize("start", [SIM.start, start_without_resuming])
def test_a_budget_holds_through_migrations_before_and_after_it(pondering_card, start):
    fields = {"thinking_token_budget": 25, "max_tokens": 60, **PONDER}
    with InProcessServer(pondering_card, engine_flags=("--step-ms", 5), start=start) as server:
        expected = read_texts(server.chat(**fields))
        with server.stream(stream_options={"include_usage": True}, **fields) as events:
            received = []
            for length in (3, 30):
                received += [next(events) for _ in range(length - len(received))]
                server.crash_worker()
            *rest, last, _ = events
        assert server.model()["moves"]["crash"]
    deltas = [event["choices"][0]["delta"] for event in received + rest]
    reasoning = "".join(delta.get("reasoning", "") for delta in deltas)
    assert (reasoning, join_text(received + rest)) == expected
    assert last["usage"]["completion_tokens"] == 60
    assert last["usage"]["completion_tokens_details"] == {"reasoning_tokens": 25}


def test_a_budget_is_rejected_if_the_reasonings_end_is_unknown(card):
    postprocessor = default_postprocessor(card)
    with InProcessServer(
        replace(card, reasoning_parser="unknown"), postprocessor=postprocessor
    ) as server:
        error = server.chat(thinking_budget=3).json()["error"]
    assert error["param"] == "thinking_budget"
    assert "cannot tell where the reasoning ends" in error["message"]


def test_a_model_that_does_not_reason_is_within_any_budget(sim):
    body = sim.chat(thinking_token_budget=1, **script(THOUGHT)).json()
    assert body["choices"][0]["message"]["content"] == THOUGHT
    assert "completion_tokens_details" not in body["usage"]
