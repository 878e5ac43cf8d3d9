"""The real Codex, with no settings but those that `dyn run --exec` gives it."""

import json

import pytest

from tests.support.agent_clients import PIXEL_PNG, find_agent_clients, run_agent
from tests.support.chats import hermes

pytestmark = pytest.mark.slow

TASK = "What do the note and the picture say?"


def run_codex(folder, rules, *flags, options=""):
    (folder / "replies.json").write_text(json.dumps({"rules": rules}))
    command = f"codex exec --skip-git-repo-check {options} '{TASK}'"
    flags = ("--reply-script", folder / "replies.json", *flags)
    return run_agent(folder, command, *flags, clients=find_agent_clients())


def test_codex_runs_a_command_and_views_a_picture_with_its_reasoning_kept(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/note.txt").write_text("Buy milk.")
    (tmp_path / "work/dot.png").write_bytes(PIXEL_PNG)
    read, view = hermes("exec_command", cmd="cat note.txt"), hermes("view_image", path="dot.png")
    rules = [
        {"after": TASK, "reply": f"<think>The note first.</think>{read}"},
        {"after": "Buy milk.", "reply": f"<think>Now the picture.</think>{view}"},
        {
            "after": "[Omitted: image.",
            "contains": ["The note first.", "Now the picture."],
            "reply": "Milk, and I cannot see pictures.",
        },
    ]
    # A -c of the user's own must not displace those that dyn adds.
    options = "-c hide_agent_reasoning=true"
    result = run_codex(tmp_path, rules, "--api-key", "k", options=options)
    assert (result.returncode, result.stdout) == (0, f"{rules[2]['reply']}\n"), result.stderr
    assert "dyn" not in (tmp_path / "home/.codex/config.toml").read_text()
