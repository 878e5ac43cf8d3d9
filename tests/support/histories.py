"""Random conversations and tool schemas of every shape that a client can hold."""

import itertools
import json

from tests.support.chats import call, say

ODD_SCHEMAS = [
    True,
    {},
    {"type": ["string", "null"]},
    {"type": "null"},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": [{"type": "string"}]},
    {"type": "array", "items": {"type": "object", "properties": {"k": {}}}},
    {"type": "object"},
    {"type": "object", "additionalProperties": False},
    {"type": "object", "properties": {"type": {"type": "string"}, "items": {"const": 1}}},
    {"$ref": "#/$defs/Node"},
    {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
    {"oneOf": [{"type": "string"}, {"type": "integer", "default": 1}], "default": 2},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"enum": ["a", None]},
    {"type": "string", "description": None},
    {"type": "string", "description": 7},
]
ODD_TOOLS = [
    {"type": "function", "function": {"name": "odd_tool", **fields}}
    for fields in [
        {"description": None, "parameters": None},
        {"description": 7, "parameters": {}},
        {"parameters": {"type": "object"}},
        {"parameters": {"type": "object", "properties": None, "required": None}},
        {"parameters": {"anyOf": [{"type": "object"}]}},
        *({"parameters": {"type": "object", "properties": {"odd_key": s}}} for s in ODD_SCHEMAS),
    ]
]


def make_history(rng):
    """Return messages in any order, and the words of theirs that the prompt must have."""
    counter, words, messages, unanswered = itertools.count(), [], [], []

    def make_word():
        words.append(f"word{next(counter)}x")
        return words[-1]

    def make_content():
        shape = rng.choices(["text", "parts", "empty"], [7, 1, 1])[0]
        if shape == "parts":
            return [{"type": "text", "text": make_word()} for _ in range(2)]
        return make_word() if shape == "text" else ""

    def make_call():
        unanswered.append(rng.choice(["same", *[f"call_{next(counter)}"] * 5]))
        arguments = json.dumps(
            {"city": make_word(), "more": rng.choice([1, None, [{}], {"a": []}])}
        )
        return call("get_weather", rng.choice([arguments] * 5 + [arguments[:-1]]), unanswered[-1])

    for _ in range(rng.randint(1, 8)):
        roles = ["system", "developer", "user", "assistant", "calls", "tool"]
        role = rng.choices(roles, [2, 1, 6, 4, 4, 16 if unanswered else 1])[0]
        if role == "calls":
            calls = [make_call() for _ in range(rng.randint(1, 3))]
            messages.append(say("assistant", rng.choice([make_content, str])(), tool_calls=calls))
        elif role == "tool":
            rng.shuffle(unanswered)
            is_known = unanswered and rng.random() < 0.8
            call_id = unanswered.pop() if is_known else rng.choice(["unknown", None])
            messages.append(say("tool", make_content(), tool_call_id=call_id))
        else:
            messages.append(say(role, make_content()))
        if messages[-1]["role"] == "assistant" and rng.random() < 0.2:
            messages[-1]["reasoning_content"] = "Hm."
    return messages, words
