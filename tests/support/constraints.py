"""Checks of structured output that every real engine must pass."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic

from tests.support.chats import say

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
NEEDS_LLGUIDANCE = {"type": "string", "pattern": "^a+$", "maxLength": 2}
PERSON_PROMPT = [say("user", "Make up a person, as JSON.")]
AMBIGUOUS_GRAMMAR = {"structured_outputs": {"grammar": "root ::= e\ne ::= e e | [a-z ]"}}
THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False, "shut": True}}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=4)


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    pet: Pet | None


def json_schema(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    }


def force_tool(name):
    return {"type": "function", "function": {"name": name}}


def check_constraint_kinds(server, backend):
    """Check each kind of constraint at temperature 1, batched with an unconstrained request."""
    sampling = {"temperature": 1, "seed": 1, "max_tokens": 150}
    named = {"structured_outputs": {"backend": backend}, **THINKING_OFF}
    constraints = [
        {"json": PERSON},
        {"regex": r"[A-Z]{2}-\d{3}"},
        {"choice": ["snow 雪", "rain"]},
        {"grammar": 'root ::= "(" [a-c] ")"'},
    ]
    bodies = [
        sampling | named | {"structured_outputs": constraint | {"backend": backend}, "n": 2}
        for constraint in constraints
    ]
    with ThreadPoolExecutor(5) as threads:
        unconstrained = threads.submit(server.complete, "1, 2, 3,", temperature=0, max_tokens=6)
        responses = list(threads.map(lambda body: server.chat(PERSON_PROMPT, **body), bodies))
    assert unconstrained.result().json()["choices"][0]["text"] == " 4, 5,"
    people, codes, weathers, letters = map(_get_finished_texts, responses)
    for text in people:
        jsonschema.validate(json.loads(text), PERSON)
    assert all(re.fullmatch(r"[A-Z]{2}-\d{3}", text) for text in codes)
    assert set(weathers) <= {"snow 雪", "rain"}
    assert set(letters) <= {"(a)", "(b)", "(c)"}

    cut = server.chat(PERSON_PROMPT, max_tokens=3, **named, **json_schema(PERSON))
    assert cut.json()["choices"][0]["finish_reason"] == "length"
    with server.openai() as client:
        common = {"model": "", "messages": PERSON_PROMPT, "extra_body": named, **sampling}
        parsed = client.chat.completions.parse(response_format=Owner, **common)
        assert isinstance(parsed.choices[0].message.parsed, Owner)
        tools = [openai.pydantic_function_tool(Pet)]
        called = client.chat.completions.parse(tools=tools, tool_choice=force_tool("Pet"), **common)
        (call,) = called.choices[0].message.tool_calls
        assert isinstance(call.function.parsed_arguments, Pet)


def check_whitespace_is_limited(server, backend, longest=16):
    """A model that would write only spaces and newlines must still finish its JSON."""
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    constraint = {"json": schema | {"additionalProperties": False}, "backend": backend}
    for blank in (" ", "\n"):
        *_, token_id = server.http.post("/tokenize", json={"prompt": blank}).json()["tokens"]
        fields = {"temperature": 0, "max_tokens": 120, "logit_bias": {token_id: 100}}
        (choice,) = server.complete("JSON:", structured_outputs=constraint, **fields).json()[
            "choices"
        ]
        assert (choice["finish_reason"], json.loads(choice["text"])) == ("stop", {"a": 1})
        assert max(map(len, re.findall(r"\s*", choice["text"]))) <= longest


def check_every_end_token_ends_a_grammar(server, backend, end_token_ids):
    """Each end token may end the output as soon as the grammar allows it, and no earlier."""
    for token_id in end_token_ids:
        fields = {"temperature": 0, "max_tokens": 12, "logit_bias": {token_id: 100}}
        constraint = {"regex": r"7[a-z ]{3,}", "backend": backend}
        response = server.complete(
            "Hi", structured_outputs=constraint, return_token_ids=True, **fields
        )
        (choice,) = response.json()["choices"]
        assert (choice["finish_reason"], choice["token_ids"][-1]) == ("stop", token_id)
        assert re.fullmatch(constraint["regex"], choice["text"])
        assert len(choice["token_ids"]) <= 6


def check_reasoning_is_unconstrained(server, backend):
    """Check that a constraint applies to the content, and not to the reasoning before it.

    The server needs `PONDERING_TEMPLATE`, which opens a reasoning block when `ponder` is set. The
    small model closes that block only because the earlier turns of the chat show it how.
    """
    fields = {"temperature": 0, "max_tokens": 40, "structured_outputs": {"backend": backend}}
    fields |= json_schema({"const": 7})
    (direct,) = server.chat(**fields, **THINKING_OFF).json()["choices"]
    assert (json.loads(direct["message"]["content"]), direct["finish_reason"]) == (7, "stop")
    assert "reasoning" not in direct["message"]

    question = say("user", "Go on.")
    chat = [question, say("assistant", "Done.", reasoning_content="Let me see")] * 4 + [question]
    (choice,) = server.chat(chat, **fields, chat_template_kwargs={"ponder": True}).json()["choices"]
    assert choice["message"]["reasoning"] == "Let me see"
    assert json.loads(choice["message"]["content"]) == 7


def _get_finished_texts(response):
    assert response.status_code == 200, response.text
    choices = response.json()["choices"]
    texts = [c["message"]["content"] for c in choices if c["finish_reason"] == "stop"]
    assert texts, choices
    return texts
