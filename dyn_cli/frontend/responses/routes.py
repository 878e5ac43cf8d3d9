"""The handlers of /v1/responses."""

from functools import partial

from dyn_cli.core.errors import DynError
from dyn_cli.frontend.answering import Answering, tokenize
from dyn_cli.frontend.fields import Json, convert
from dyn_cli.frontend.http.errors import openai_error, reworded
from dyn_cli.frontend.http.exchange import Exchange
from dyn_cli.frontend.openai.requests import ChatBody, to_completion
from dyn_cli.frontend.responses.requests import NAMES, read_body, to_chat
from dyn_cli.frontend.responses.writer import ResponseWriter


def show_error(error: DynError) -> tuple[int, Json]:
    return openai_error(reworded(error, NAMES))


async def create(answering: Answering, exchange: Exchange) -> None:
    body = read_body(fields := await exchange.json(), answering.screen)
    chat = to_chat(body, fields)
    writer = partial(ResponseWriter, body, fields, exchange.id)
    await answering.answer(exchange, to_completion(convert(chat, ChatBody), chat), writer)


async def input_tokens(answering: Answering, exchange: Exchange) -> None:
    body = read_body(fields := await exchange.json(), answering.screen)
    chat = convert(to_chat(body, fields), ChatBody)
    tokens = await tokenize(exchange, answering.fleet.find(chat.model), chat.chat())
    await exchange.respond({"object": "response.input_tokens", "input_tokens": len(tokens)})
