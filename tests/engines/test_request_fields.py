"""Every field of the engines' own request classes is known to dyn. No engine serves here."""

import pytest

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.anthropic.request import parse_messages_request
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.protocols.openai.request import parse_chat_request, parse_completion_request
from tests.support.chats import API_SETTINGS, parse_unstored_response
from tests.support.engines import SGLANG, VLLM
from tests.support.server import HELLO

pytestmark = pytest.mark.engine

APIS = {
    "chat": (parse_chat_request, {"messages": HELLO}),
    "completions": (parse_completion_request, {"prompt": "Hi"}),
    "responses": (parse_unstored_response, {"input": "Hi"}),
    "messages": (parse_messages_request, {"messages": HELLO}),
}


@pytest.fixture(scope="module", params=[VLLM, SGLANG], ids=str)
def defaults(request):
    """The default of each field of the engine's server, by API."""
    return request.param.call("list_request_fields")


def find_error(api, fields):
    parse, body = APIS[api]
    try:
        parse(fields | body, FieldValidator(strict=True), API_SETTINGS)
    except InvalidRequest as error:
        return str(error)
    return ""


@pytest.mark.parametrize("api", APIS)
def test_no_field_is_unknown(defaults, api):
    assert len(defaults[api]) > 10
    assert [name for name in defaults[api] if "is unknown" in find_error(api, {name: 12345})] == []


@pytest.mark.parametrize("api", APIS)
def test_every_default_is_accepted(defaults, api):
    given = {name: value for name, value in defaults[api].items() if value is not None}
    errors = {name: find_error(api, {name: value}) for name, value in given.items()}
    assert {name: error for name, error in errors.items() if error} == {}
