import pytest
from msgspec.structs import replace

from dyn_cli.api import Chat, InvalidRequest
from dyn_cli.processing.chat.renderer import ChatRenderer
from dyn_cli.processing.chat.template import compile_template
from dyn_cli.processing.model_support import inspect_model_support
from tests.support.chats import TOOL_TEMPLATE, WEATHER, call, say

HI = [say("user", "Hi")]


def with_template(card, source):
    return replace(card, chat_templates={"default": source})


def render(card, messages=HI, **fields):
    return ChatRenderer(card, compile_template).render(Chat(messages=messages, **fields))


def test_a_request_with_tools_uses_the_tool_use_template(card):
    templates = {"default": "plain {{ messages[0].content }}", "tool_use": TOOL_TEMPLATE}
    card = replace(card, chat_templates=templates)
    assert render(card) == "plain Hi"
    assert "get_weather" in render(card, tools=[WEATHER])
    assert inspect_model_support(card).format.tool_parser == "hermes"


def test_a_requests_own_template_replaces_the_models(card):
    assert render(card, template="own {{ messages[0].content }}") == "own Hi"


def test_a_requests_invalid_template_is_the_clients_error(card):
    with pytest.raises(InvalidRequest, match=r"chat_template is invalid: .* line 1"):
        render(card, template="{% if %}")


def test_a_model_without_a_template_cannot_chat(card):
    with pytest.raises(InvalidRequest, match="has no chat template"):
        render(replace(card, chat_templates={}))


def test_a_templates_own_error_reaches_the_client(card):
    source = "{{ raise_exception('One turn only.') if messages[1:] else messages[0].content }}"
    with pytest.raises(InvalidRequest, match="One turn only"):
        render(with_template(card, source), [*HI, say("assistant", "Yes?"), *HI])


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__[1] }}", "{{ messages.append(1) }}"])
def test_templates_run_in_a_sandbox(card, source):
    card = with_template(card, source)
    with pytest.raises(InvalidRequest, match="unsafe"):
        render(card)
    assert "unsafe" in inspect_model_support(card).template_problem


def test_a_malformed_call_in_the_history_does_not_end_the_conversation(card):
    assistant = say("assistant", "", tool_calls=[call("f", '{"city": "Os')])
    text = render(with_template(card, TOOL_TEMPLATE), [*HI, assistant])
    assert '"arguments": {"arguments": "{\\"city\\": \\"Os"}' in text


def test_a_template_without_tool_turns_gets_them_as_text(card):
    assistant = say("assistant", "Wait.", tool_calls=[call("f", '{"n":1}')])
    text = render(card, [*HI, assistant, say("tool", "42", tool_call_id="abcDEF123")])
    assert 'Wait.\n<tool_call>\n{"name": "f", "arguments": {"n":1}}\n</tool_call>' in text
    assert "user\n<tool_response>\n42\n</tool_response>" in text


def test_a_template_without_system_messages_gets_them_in_the_first_user_turn(card):
    source = "{% for m in messages if m.role == 'user' %}[{{ m.content }}]{% endfor %}"
    messages = [say("system", "A"), *HI, say("developer", "B"), say("user", "Bye")]
    assert render(with_template(card, source), messages) == "[A\n\nHi\n\nB\n\nBye]"


def test_a_continued_message_may_repeat_the_templates_own_words(card):
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert render(card, [*HI, say("assistant", "im_end")], **fields).endswith("assistant\nim_end")


def test_a_template_that_only_asks_for_hermes_calls_gets_that_parser(card):
    instructions = '{% if tools %}Write <tool_call>{"name": ..., "arguments": ...}{% endif %}'
    source = instructions + "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert inspect_model_support(with_template(card, source)).format.tool_parser == "hermes"
    assert inspect_model_support(card).format.tool_parser is None


def test_the_developer_role_becomes_system_if_the_template_rejects_it(card):
    source = (
        "{% for m in messages %}"
        "{{ raise_exception('No.') if m.role == 'developer' else m.role }} {{ m.content }};"
        "{% endfor %}"
    )
    assert render(with_template(card, source), [say("developer", "A"), *HI]) == "system A;user Hi;"
