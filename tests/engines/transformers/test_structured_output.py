"""The real model under both grammar libraries."""

import pytest

from dyn_cli.core.grammar import GRAMMAR_BACKENDS
from tests.support.chats import PONDERING_TEMPLATE
from tests.support.constraints import check_shapes, check_thinking
from tests.support.models import model_dir
from tests.support.server import Server

pytestmark = [pytest.mark.engine, pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)]


@pytest.fixture(scope="module")
def server():
    flags = ("--backend", "transformers", "--chat-template", PONDERING_TEMPLATE)
    with Server(model_dir(weights=True), *flags) as server:
        yield server.ready()


def test_every_finished_answer_has_its_shape(server, backend):
    check_shapes(server, backend)


def test_the_thinking_is_free(server, backend):
    check_thinking(server, backend)
