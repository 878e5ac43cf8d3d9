"""Images, files and other servers' blocks in a conversation with a model that reads only text."""

import base64
import json

import pytest

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.media.chat_parts import take_media_sources
from dyn_cli.frontend.protocols.anthropic.request import parse_messages_request
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.processing.chat.normalize import extract_text
from tests.support.chats import API_SETTINGS, call, parse_chat, say

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_NOTE = "[Omitted: image. This model cannot read it.]"
TOOL_USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}


def read_chat(*messages):
    return take_media_sources(parse_chat(messages=list(messages)), {})[0].messages


def read_messages(*messages):
    fields = {"messages": list(messages)}
    _, request = parse_messages_request(fields, FieldValidator(strict=True), API_SETTINGS)
    return take_media_sources(request.sources[0], {})[0].messages


def list_texts(messages):
    return [extract_text(message["content"]) for message in messages]


def document(**source):
    return {"type": "document", "source": source}


def file_part(data, media_type, name="a.txt"):
    prefix = f"data:{media_type};base64," if media_type else ""
    file = {"filename": name, "file_data": prefix + base64.b64encode(data).decode()}
    return {"type": "file", "file": file}


each_api = pytest.mark.parametrize("read", [read_chat, read_messages])
each_unreadable_part = pytest.mark.parametrize(
    ("part", "label"),
    [
        (IMAGE, "image"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "image"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "audio"),
        (document(type="base64", media_type="application/pdf", data="JVBERg=="), "file"),
        (document(type="file", file_id="1") | {"title": "Plan"}, "file Plan"),
        (file_part(b"%PDF", "application/pdf", "a.pdf"), "file a.pdf"),
        (file_part(b"%PDF", None, "A.PDF"), "file A.PDF"),
        (file_part(b"\x80\x81", "text/plain"), "file a.txt"),
        (file_part(b"x", "text/plain;charset=unheard-of"), "file a.txt"),
        ({"type": "hologram"}, "hologram"),
    ],
)


@each_api
@each_unreadable_part
@pytest.mark.parametrize("between", [[say("assistant", "Hm.")], []])
def test_an_earlier_attachment_becomes_a_note(read, part, label, between):
    messages = read(say("user", [part]), *between, say("user", "Next."))
    assert list_texts(messages)[0] == f"[Omitted: {label}. This model cannot read it.]"


@each_api
@each_unreadable_part
@pytest.mark.parametrize("after", [[], [say("system", "Mind this.")]])
def test_an_attachment_in_the_users_latest_message_is_rejected(read, part, label, after):
    with pytest.raises(InvalidRequest, match=repr(part["type"])) as caught:
        read(say("user", "Hi."), say("assistant", "Hm."), say("user", [part]), *after)
    assert caught.value.param == "messages[2].content[0]"


def test_the_error_for_an_image_has_the_words_that_claude_code_looks_for():
    with pytest.raises(InvalidRequest, match="Could not process image"):
        read_messages(say("user", [IMAGE]), say("assistant", "It shows"))


def test_a_tools_image_becomes_a_note_inside_its_result_or_after_it():
    result = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}
    as_messages = read_messages(say("assistant", [TOOL_USE]), say("user", [result, IMAGE]))
    as_chat = read_chat(
        say("assistant", "", tool_calls=[call("f", "{}", "1")]),
        say("tool", [IMAGE], tool_call_id="1"),
        say("user", [IMAGE]),
    )
    assert list_texts(as_messages) == list_texts(as_chat) == ["", IMAGE_NOTE, IMAGE_NOTE]


@each_api
@pytest.mark.parametrize(
    ("part", "text"),
    [
        (document(type="text", data="Snø.") | {"title": "A", "context": "B"}, "A\nB\nSnø."),
        (document(type="content", content=[{"type": "text", "text": "Snø."}]), "Snø."),
        (document(type="content", content="Snø."), "Snø."),
        (file_part("Snø.".encode("utf-8-sig"), "Text/Plain"), "a.txt\nSnø."),
        (file_part("Snø.".encode("utf-16"), None), "a.txt\nSnø."),
        (file_part("Snø.".encode("latin-1"), "text/csv;charset=iso-8859-1"), "a.txt\nSnø."),
        (file_part(b"{}", "application/json", "a.json"), "a.json\n{}"),
    ],
)
def test_a_plain_document_gives_its_text(read, part, text):
    assert list_texts(read(say("user", [part]))) == [text]


def test_a_search_result_gives_its_text():
    content = [{"type": "text", "text": "Snow."}]
    result = {"type": "search_result", "title": "Oslo", "source": "yr", "content": content}
    assert list_texts(read_messages(say("user", [result]))) == ["Oslo\nyr\nSnow."]


def test_a_tool_that_another_server_ran_becomes_a_call_and_its_result():
    page = {"type": "web_fetch_result", "url": "u", "content": document(type="text", data="Snow.")}
    blocks = [
        {"type": "redacted_thinking", "data": "xyz"},
        TOOL_USE | {"type": "server_tool_use", "name": "web_fetch"},
        {
            "type": "web_fetch_tool_result",
            "tool_use_id": "1",
            "content": page | {"encrypted_content": "xyz"},
        },
        {"type": "text", "text": "It snows."},
    ]
    calling, result, answer, _ = read_messages(say("assistant", blocks), say("user", "Thanks."))
    assert calling == say("assistant", "", tool_calls=[call("web_fetch", "{}", "1")])
    assert (result["role"], json.loads(result["content"])) == ("tool", page | {"content": "Snow."})
    assert answer == say("assistant", "It snows.")


@pytest.mark.parametrize(("summary", "first"), [("Summary.", "Summary."), (None, "Old.")])
def test_a_compaction_block_replaces_the_messages_before_it(summary, first):
    blocks = [{"type": "compaction", "content": summary}, {"type": "text", "text": "So."}]
    messages = read_messages(
        say("system", "Rules."), say("user", "Old."), say("assistant", blocks), say("user", "New.")
    )
    assert list_texts(messages) == ["Rules.", first, "So.", "New."]


def test_a_spoken_reply_and_a_custom_call_are_accepted_in_a_chats_history():
    custom = {"id": "1", "type": "custom", "custom": {"name": "f", "input": "x"}}
    spoken, calling = read_chat(
        say("assistant", None, audio={"id": "a"}), say("assistant", None, tool_calls=[custom])
    )
    assert spoken == say("assistant", "[Omitted: audio. This model cannot read it.]")
    assert calling["tool_calls"] == [call("f", '{"input": "x"}', "1")]
