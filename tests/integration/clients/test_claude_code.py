"""The real Claude Code, started by `dyn run --exec` with no settings of its own."""

import json

import pytest

from tests.support.agent_clients import PIXEL_PNG, find_agent_clients, run_agent
from tests.support.chats import hermes

pytestmark = pytest.mark.slow

TASK = "Copy note.txt to copy.txt."
THOUGHT = "The note comes first."


def reply(thought, text):
    return f"<think>\n{thought}\n</think>\n\n{text}"


# Each rule after the first applies only if the first reply's hidden thinking is in the prompt.
LATER_RULES = {
    "Buy milk.": hermes("Write", file_path="copy.txt", content="Milk."),
    "File created successfully": hermes("Read", file_path="pixel.png"),
    "[Omitted: image.": hermes("ToolSearch", query="select:CronList", max_results=1),
    "The tool CronList is now available.": hermes("CronList"),
    "No scheduled jobs": "Copied.",
}
RULES = [
    {"after": TASK, "tool": "Read", "reply": reply(THOUGHT, hermes("Read", file_path="note.txt"))},
    *(
        {"after": after, "contains": THOUGHT, "reply": reply("Next.", text)}
        for after, text in LATER_RULES.items()
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claude")
    (folder / "work").mkdir()
    (folder / "work/note.txt").write_text("Buy milk.")
    (folder / "work/pixel.png").write_bytes(PIXEL_PNG)
    (folder / "replies.json").write_text(json.dumps({"rules": RULES}))
    return folder


@pytest.fixture(scope="module")
def messages(folder):
    """The assistant's messages in Claude Code's transcript of one turn that follows the rules."""
    command = f"claude -p '{TASK}' --allowedTools Read,Write --max-turns 8"
    flags = ("--reply-script", folder / "replies.json")
    process = run_agent(folder, command, *flags, clients=find_agent_clients())
    assert (process.returncode, process.stdout) == (0, "Copied.\n"), process.stderr
    (transcript,) = (folder / "home/.claude/projects").glob("*/*.jsonl")
    entries = map(json.loads, transcript.read_text().splitlines())
    return [entry["message"] for entry in entries if entry["type"] == "assistant"]


def test_a_turn_survives_hidden_thinking_an_image_and_a_deferred_tool(messages, folder):
    blocks = [block for message in messages for block in message["content"]]
    calls = [block["name"] for block in blocks if block["type"] == "tool_use"]
    assert calls == ["Read", "Write", "Read", "ToolSearch", "CronList"]
    assert {block["thinking"] for block in blocks if block["type"] == "thinking"} == {""}
    assert (folder / "work/copy.txt").read_text() == "Milk."


def test_each_request_finds_the_prompt_before_it_cached(messages):
    usages = list({message["id"]: message["usage"] for message in messages}.values())
    cached = [usage["cache_read_input_tokens"] for usage in usages]
    prompts = [usage["input_tokens"] + usage["cache_read_input_tokens"] for usage in usages]
    assert len(usages) == len(RULES)
    missed = [prompt - hit for prompt, hit in zip(prompts, cached[1:], strict=False)]
    assert max(missed) < 16, (prompts, cached)  # less than one block
