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
def events(folder):
    """What Claude Code prints during one turn that follows the rules."""
    options = "--allowedTools Read,Write --max-turns 8 --output-format stream-json --verbose"
    command = f"claude -p '{TASK}' {options} --include-partial-messages"
    flags = ("--reply-script", folder / "replies.json")
    process = run_agent(folder, command, *flags, clients=find_agent_clients())
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def test_a_turn_survives_hidden_thinking_an_image_and_a_deferred_tool(events, folder):
    blocks = [b for e in events if e["type"] == "assistant" for b in e["message"]["content"]]
    calls = [block["name"] for block in blocks if block["type"] == "tool_use"]
    assert calls == ["Read", "Write", "Read", "ToolSearch", "CronList"]
    assert {block["thinking"] for block in blocks if block["type"] == "thinking"} == {""}
    assert (events[-1]["result"], (folder / "work/copy.txt").read_text()) == ("Copied.", "Milk.")


def test_each_request_finds_the_prompt_before_it_cached(events):
    streamed = [event["event"] for event in events if event["type"] == "stream_event"]
    usages = [event["usage"] for event in streamed if event["type"] == "message_delta"]
    cached = [usage["cache_read_input_tokens"] for usage in usages]
    prompts = [usage["input_tokens"] + usage["cache_read_input_tokens"] for usage in usages]
    assert len(usages) == len(RULES)
    missed = [prompt - hit for prompt, hit in zip(prompts, cached[1:], strict=False)]
    assert max(missed) < 16, (prompts, cached)  # less than one block
