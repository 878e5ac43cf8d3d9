import pytest
from msgspec.structs import replace

from tests.support.chats import TOOL_TEMPLATE
from tests.support.models import read_card


@pytest.fixture(scope="session")
def agent_card(model):
    """The card of a model that calls tools and reasons, for an `InProcessServer`."""
    card = read_card(model, chat_template=TOOL_TEMPLATE)
    return replace(card, tool_parser="hermes", reasoning_parser="qwen3")
