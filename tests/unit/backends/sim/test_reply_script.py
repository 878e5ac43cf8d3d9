"""`--reply-script`: reading the file, and choosing a reply by the prompt."""

import json

import pytest
from msgspec.structs import replace

from dyn_cli.backends.sim.arguments import parse_args
from dyn_cli.core.errors import ConfigError
from tests.support.chats import CLOCK, TOOL_TEMPLATE, say, script
from tests.support.in_process import NO_DELAYS, InProcessServer
from tests.support.models import read_card

SCRIPT = """\
[[rules]]
after = "task"
tool = "get_time"
reply = '''
Første
call.'''

[[rules]]
after = "result"
contains = ["secret", "task"]
reply = "Both."

[[rules]]
after = "result"
reply = "Done."

[[rules]]
contains = "title"
reply = "A title."
"""


def load(path, data):
    path.write_bytes(data)
    return parse_args(["--reply-script", str(path)]).reply_script


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("script") / "replies.toml"
    path.write_text(SCRIPT)
    card = replace(read_card(model, chat_template=TOOL_TEMPLATE), tool_parser="hermes")
    flags = (*NO_DELAYS, "--reply-script", path, "--reply-tokens", 5)
    with InProcessServer(card, engine_flags=flags) as server:
        yield server


def ask(server, text, **fields):
    response = server.chat(messages=[say("user", text)], **fields)
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("text", "tools", "reply"),
    [
        ("task", [CLOCK], "Første\ncall."),
        ("task result", [CLOCK], "Done."),
        ("task result task", [CLOCK], "Første\ncall."),
        ("secret task result", [CLOCK], "Both."),
        ("title for task", [], "A title."),
        ("result title", [], "Done."),
    ],
)
def test_the_rule_for_the_latest_text_in_the_prompt_replies(server, text, tools, reply):
    assert [ask(server, text, tools=tools) for _ in range(2)] == [reply, reply]


def test_a_prompt_that_no_rule_matches_gets_generated_words(server):
    assert len(ask(server, "task").split()) == 5


def test_a_requests_own_reply_overrides_the_script(server):
    assert ask(server, "result", **script("Mine.")) == "Mine."


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_script(tmp_path, encoding):
    saved = SCRIPT.replace("\n", "\r\n").encode(encoding)
    assert load(tmp_path / "A.TOML", saved) == load(tmp_path / "a.toml", SCRIPT.encode())


def test_a_script_may_be_json(tmp_path):
    data = json.dumps({"rules": [{"after": "a", "reply": "b"}]}).encode("utf-8-sig")
    toml = b"[[rules]]\nafter = 'a'\nreply = 'b'"
    assert load(tmp_path / "A.JSON", data) == load(tmp_path / "a.toml", toml)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "rules:\n- reply: a", r"a.yaml is not valid TOML: .*line 1"),
        ("a.json", "{", "a.json is not valid JSON"),
        ("a.toml", "", "missing required field `rules`"),
        ("a.toml", "[[rules]]\nreply = ''\nwhen = 'a'", r"`when` - at `\$.rules\[0\]`.*have after"),
        ("a.toml", "[[rules]]\nreply = ''\nafter = ''", r"rules\[0\].after"),
    ],
)
def test_an_invalid_script_is_rejected_with_its_cause(tmp_path, name, text, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path / name, text.encode())


def test_a_missing_script_is_rejected(tmp_path):
    with pytest.raises(ConfigError, match="--reply-script: cannot read"):
        parse_args(["--reply-script", str(tmp_path / "none.toml")])
