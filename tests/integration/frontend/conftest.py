import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from dyn_cli.worker.runner import RequestRunner
from tests.support.chats import TOOL_TEMPLATE
from tests.support.models import read_card


@pytest.fixture(scope="session")
def agent_card(model):
    """The card of a model that calls tools and reasons, for an `InProcessServer`."""
    card = read_card(model, chat_template=TOOL_TEMPLATE)
    return replace(card, tool_parser="hermes", reasoning_parser="qwen3")


@pytest.fixture
def prompts(card, monkeypatch):
    """The text of each prompt that an `InProcessServer`'s worker gets during the test."""
    texts, run = [], RequestRunner.run
    tokenizer = Tokenizer.from_file(f"{card.tokenizer_dir}/tokenizer.json")

    def record(self, message, *callbacks):
        texts.append(tokenizer.decode(message.request.token_ids, skip_special_tokens=False))
        return run(self, message, *callbacks)

    monkeypatch.setattr(RequestRunner, "run", record)
    return texts
