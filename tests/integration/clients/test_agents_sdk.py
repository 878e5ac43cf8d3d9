"""The OpenAI Agents SDK as its users run it: configured by the environment, with strict tools."""

import json
import shlex
import sys

import pytest

from tests.support.agent_clients import MODEL_NAME, run_agent
from tests.support.chats import hermes

pytestmark = pytest.mark.slow

PROGRAM = f'''
import asyncio
from agents import Agent, Runner, function_tool

@function_tool
def locate(person: str) -> str:
    """Find a person."""
    return f"{{person}} is in Oslo."

@function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Snow in {{city}}."

async def main():
    agent = Agent(name="Forecaster", model="{MODEL_NAME}", tools=[locate, get_weather])
    for chains in (False, True):
        task = dict(starting_agent=agent, input="Is Kim cold?", auto_previous_response_id=chains)
        print((await Runner.run(**task)).final_output)
        streamed = Runner.run_streamed(**task)
        async for _ in streamed.stream_events():
            pass
        print(streamed.final_output)

asyncio.run(main())
'''
RULES = [
    {"after": "Is Kim cold?", "reply": f"<think>Where?</think>{hermes('locate', person='Kim')}"},
    {
        "after": "Kim is in Oslo.",
        "reply": f"<think>Hm.</think>{hermes('get_weather', city='Oslo')}",
    },
    {
        "after": "Snow in Oslo.",
        "contains": ["Is Kim cold?", "Where?", "Kim is in Oslo.", "Hm."],
        "reply": "<think>Snow is cold.</think>Yes.",
    },
]


def test_an_agent_calls_two_tools_with_and_without_stored_responses(tmp_path):
    (tmp_path / "replies.json").write_text(json.dumps({"rules": RULES}))
    command = shlex.join([sys.executable, "-c", PROGRAM])
    result = run_agent(tmp_path, command, "--reply-script", tmp_path / "replies.json")
    assert (result.returncode, result.stdout) == (0, "Yes.\n" * 4), result.stderr
