"""One conversation with a tool call, as each chat API spells it."""

from tests.support.chats import WEATHER, call, say

FUNCTION, ARGUMENTS, ID = WEATHER["function"], '{"city": "Oslo"}', "call_abcDEF123"
CHAT = {
    "tools": [WEATHER],
    "messages": [
        say("system", "Be brief."),
        say("user", "Weather?"),
        say("assistant", "Wait.", reasoning="Hm.", tool_calls=[call("get_weather", ARGUMENTS, ID)]),
        say("tool", "Snow.", tool_call_id=ID),
    ],
}
RESPONSES = {
    "tools": [{"type": "function", "strict": False, **FUNCTION}],
    "instructions": "Be brief.",
    "input": [
        say("user", [{"type": "input_text", "text": "Weather?"}]),
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        say("assistant", [{"type": "output_text", "text": "Wait."}], type="message"),
        {"type": "function_call", "call_id": ID, "name": "get_weather", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": ID, "output": "Snow."},
    ],
}
MESSAGES = {
    "tools": [
        {
            "input_schema": FUNCTION["parameters"],
            "name": "get_weather",
            "description": FUNCTION["description"],
        }
    ],
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: 1"},
        {"type": "text", "text": "Be brief."},
    ],
    "messages": [
        say("user", "Weather?"),
        say(
            "assistant",
            [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": ID, "name": "get_weather", "input": {"city": "Oslo"}},
            ],
        ),
        say(
            "user",
            [
                {
                    "type": "tool_result",
                    "tool_use_id": ID,
                    "content": [{"type": "text", "text": "Snow."}],
                }
            ],
        ),
    ],
}
OLLAMA_CHAT = {
    "tools": [WEATHER],
    "messages": [
        say("system", "Be brief."),
        say("user", "Weather?"),
        say(
            "assistant",
            "Wait.",
            thinking="Hm.",
            tool_calls=[{"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}],
        ),
        say("tool", "Snow.", tool_name="get_weather"),
    ],
}
