"""The handlers of /v1/responses."""

from functools import partial

from dyn_cli.frontend.answering import Answering, tokenize
from dyn_cli.frontend.fields import convert
from dyn_cli.frontend.http.errors import as_sent
from dyn_cli.frontend.http.exchange import Exchange
from dyn_cli.frontend.openai.requests import ChatBody, to_completion
from dyn_cli.frontend.responses.requests import NAMES, read_body, to_chat
from dyn_cli.frontend.responses.writer import ResponseWriter


async def create(answering: Answering, exchange: Exchange) -> None:
    body = read_body(fields := await exchange.json(), answering.screen)
    chat = to_chat(body, fields)
    writer = partial(ResponseWriter, body, fields, exchange.id)
    with as_sent(NAMES):
        await answering.answer(exchange, to_completion(convert(chat, ChatBody), chat), writer)


async def input_tokens(answering: Answering, exchange: Exchange) -> None:
    body = read_body(fields := await exchange.json(), answering.screen)
    chat = convert(to_chat(body, fields), ChatBody)
    with as_sent(NAMES):
        tokens = await tokenize(exchange, answering.fleet.find(chat.model), chat.chat())
    await exchange.respond({"object": "response.input_tokens", "input_tokens": len(tokens)})
