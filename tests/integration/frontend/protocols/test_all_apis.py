"""Behaviour that every API has in common."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.conversations import CHAT, MESSAGES, RESPONSES
from tests.support.in_process import InProcessServer
from tests.support.openapi import check
from tests.support.server import HELLO

ROUTES = {"/v1/chat/completions": CHAT, "/v1/responses": RESPONSES, "/v1/messages": MESSAGES}
GREETINGS = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HELLO},
    "/invocations": {"inputs": "Hi"},
}


def test_one_conversation_gets_the_same_response_in_every_api(agent_sim):
    """The `sim` engine's words depend only on the prompt's token ids."""
    chat, response, message = (agent_sim.http.post(r, json=b).json() for r, b in ROUTES.items())
    text = chat["choices"][0]["message"]["content"]
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text


@pytest.mark.parametrize("route", GREETINGS)
def test_curls_default_content_type_nulls_and_unknown_fields_are_accepted(agent_sim, route):
    body = json.dumps(GREETINGS[route] | {"temperature": None, "tools": None, "trace_tag": 1})
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert agent_sim.http.post(route, content=body, headers=form).status_code == 200


def list_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from list_paths(value[key], (*path, key))


def replace_at(body, path, value):
    if not path:
        return value
    changed = body.copy()
    changed[path[0]] = replace_at(body[path[0]], path[1:], value)
    return changed


RICH_BODIES = {
    "/v1/responses": RESPONSES
    | {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": RESPONSES["tools"]}},
    "/v1/messages": MESSAGES | {"tool_choice": {"type": "auto"}, "thinking": {"type": "adaptive"}},
    "/invocations": {
        "inputs": ["a"],
        "adapters": [],
        "parameters": {"n": 1, "seed": 1, "stop_sequences": ["a"], "top_n_tokens": 1},
    },
}
ODD_VALUES = [None, True, -1, 2**70, 0.5, "", "x", [], [[]], ["x"], [{}], {}, {"type": []}]


@pytest.mark.parametrize("route", RICH_BODIES)
@given(data=st.data())
def test_no_wrong_value_gives_a_500(agent_sim, route, data):
    path = data.draw(st.sampled_from(list(list_paths(RICH_BODIES[route]))))
    body = replace_at(RICH_BODIES[route], path, data.draw(st.sampled_from(ODD_VALUES)))
    assert agent_sim.http.post(route, json=body).status_code in (200, 400, 404, 424)


class TestWithStrictFieldsAndAnApiKey:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(card):
        flags = ("--dyn-strict-fields", "--api-key", "k", "--dyn-max-tries", 1)
        with InProcessServer(card, *flags, engine_flags=("--reply-tokens", 5000)) as server:
            server.http.headers["x-api-key"] = "k"
            yield server

    def test_a_wrong_key_is_rejected_in_each_apis_format(self, server):
        http, wrong = server.http, {"x-api-key": "wrong"}
        assert http.get("/ping", headers=wrong).status_code == 200
        error = http.post("/v1/messages", headers=wrong).json()["error"]
        assert error["type"] == "authentication_error"
        assert http.post("/invocations", headers=wrong).json()["code"] == 401

    @pytest.mark.parametrize("route", GREETINGS)
    def test_an_unknown_field_is_rejected(self, server, route):
        response = server.http.post(route, json=GREETINGS[route] | {"trace_tag": 1})
        assert "--dyn-strict-fields" in response.text

    def test_a_lost_worker_ends_each_stream_with_its_apis_error_event(self, server):
        with contextlib.ExitStack() as stack:
            streams = []
            for route, body in GREETINGS.items():
                long = {"parameters": {"max_new_tokens": 5000}} if "inputs" in body else {}
                stream = server.http.stream("POST", route, json=body | long | {"stream": True})
                streams.append(stack.enter_context(stream))
            server.crash_worker()
            chat, response, message, lmi = (s.read().decode().split("\n") for s in streams)
        assert "was lost" in json.loads(chat[-5].removeprefix("data: "))["error"]["message"]
        failed = check(json.loads(response[-3].removeprefix("data: ")), "ResponseFailedEvent")
        assert "was lost" in failed["response"]["error"]["message"]
        assert message[-4] == "event: error"
        last = json.loads(lmi[-2])
        assert last["token"] == {"id": -1, "text": "", "log_prob": -1, "special_token": True}
        assert last["details"]["finish_reason"] == "error"
