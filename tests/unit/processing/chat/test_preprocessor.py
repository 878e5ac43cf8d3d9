import pytest
from tokenizers import Tokenizer, processors

from dyn_cli.api import Chat, InvalidRequest, Text, default_preprocessor
from dyn_cli.processing.chat.normalize import TemplateCapabilities, normalize
from dyn_cli.processing.model_support import inspect_model_support
from tests.support.chats import TOOL_TEMPLATE, WEATHER, call, say
from tests.support.models import card_of, copy_model

HI = [say("user", "Hi")]
BOS = 1


def prompt(card, messages=HI, **fields):
    preprocessor = default_preprocessor(card)
    return preprocessor.decode(preprocessor.encode(Chat(messages=messages, **fields)).token_ids)


def test_a_chat_gets_one_bos_and_so_does_a_raw_prompt(tmp_path):
    file = str(copy_model(tmp_path) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.post_processor = processors.TemplateProcessing("bos $A", None, [("bos", BOS)])
    tokenizer.enable_truncation(2)
    tokenizer.save(file)
    card = card_of(tmp_path, chat_template="{{ bos_token }}{{ messages[0].content }} you two")
    encode = default_preprocessor(card).encode
    ids = encode(Chat(messages=HI)).token_ids
    assert ids == encode(Text("Hi you two")).token_ids
    assert (ids[0], ids.count(BOS), len(ids)) == (BOS, 1, 4)


def test_tools_pick_the_tool_use_template(tmp_path):
    named = [
        {"name": "default", "template": "plain {{ messages[0].content }}"},
        {"name": "tool_use", "template": TOOL_TEMPLATE},
    ]
    card = card_of(copy_model(tmp_path, tokenizer_config={"chat_template": named}))
    assert prompt(card) == "plain Hi"
    assert "get_weather" in prompt(card, tools=[WEATHER])
    assert inspect_model_support(card).tool_parser == "hermes"


def test_a_templates_refusal_reaches_the_client(model):
    source = "{{ raise_exception('One turn only.') if messages[1:] else messages[0].content }}"
    with pytest.raises(InvalidRequest, match="One turn only"):
        prompt(card_of(model, chat_template=source), [*HI, say("assistant", "Yes?"), *HI])


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__[1] }}", "{{ messages.append(1) }}"])
def test_templates_run_in_a_sandbox(model, source):
    card = card_of(model, chat_template=source)
    with pytest.raises(InvalidRequest, match="unsafe"):
        prompt(card)
    assert "unsafe" in inspect_model_support(card).template_problem


def test_a_broken_call_in_the_history_does_not_end_the_conversation(model):
    asked = say("assistant", "", tool_calls=[call("f", '{"city": "Os')])
    text = prompt(card_of(model, chat_template=TOOL_TEMPLATE), [*HI, asked])
    assert '"arguments": {"arguments": "{\\"city\\": \\"Os"}' in text


def test_a_template_without_tool_turns_gets_them_as_text(card):
    asked = say("assistant", "Wait.", tool_calls=[call("f", '{"n":1}')])
    text = prompt(card, [*HI, asked, say("tool", "42", tool_call_id="abcDEF123")])
    assert 'Wait.\n<tool_call>\n{"name": "f", "arguments": {"n":1}}\n</tool_call>' in text
    assert "user\n<tool_response>\n42\n</tool_response>" in text


def test_a_template_without_system_messages_gets_them_in_the_first_user_turn(model):
    source = "{% for m in messages if m.role == 'user' %}[{{ m.content }}]{% endfor %}"
    messages = [say("system", "A"), *HI, say("developer", "B"), say("user", "Bye")]
    assert prompt(card_of(model, chat_template=source), messages) == "[A\n\nHi\n\nB\n\nBye]"


def test_a_continued_message_may_repeat_the_templates_own_words(card):
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert prompt(card, [*HI, say("assistant", "im_end")], **fields).endswith("assistant\nim_end")


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("system developer user", [("system", "0 1"), ("user", "2")]),
        ("system user system user", [("system", "0"), ("user", "1 2 3")]),
        ("user assistant system user", [("user", "0"), ("assistant", "1"), ("user", "2 3")]),
        ("user assistant tool system", [("user", "0"), ("assistant", "1"), ("tool", "2 3")]),
    ],
)
def test_a_late_instruction_leaves_the_cached_prefix_alone(roles, expected):
    messages = [{"role": role, "content": str(n)} for n, role in enumerate(roles.split())]
    shaped = normalize(messages, TemplateCapabilities(system="first"))
    assert [(m["role"], m["content"].replace("\n\n", " ")) for m in shaped] == expected
