"""The handlers of /v1/messages."""

from functools import partial

from msgspec.structs import replace

from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.errors import as_sent
from dyn_cli.frontend.protocols.anthropic.request import NAMES, read_body, to_chat
from dyn_cli.frontend.protocols.anthropic.response import MessageWriter
from dyn_cli.frontend.protocols.common.fields import convert
from dyn_cli.frontend.protocols.openai.request import ChatBody, to_completion
from dyn_cli.frontend.serving.service import GenerationService


async def create(answering: GenerationService, exchange: HttpContext) -> None:
    exchange.headers["request-id"] = exchange.id
    fields = await exchange.json()
    body = await exchange.digest(read_body, fields, answering.screen)
    chat = await exchange.digest(to_chat, body, fields)
    writer = partial(MessageWriter, body, fields, exchange.id)
    with as_sent(NAMES):
        completion = await exchange.digest(
            to_completion, convert(chat, ChatBody), chat, answering.settings
        )
        # max_tokens is required here, so clients send a large one whatever their prompt's length.
        await answering.answer(exchange, replace(completion, may_fill_context=True), writer)


async def count_tokens(answering: GenerationService, exchange: HttpContext) -> None:
    fields = await exchange.json()
    body = await exchange.digest(read_body, fields, answering.screen)
    chat = convert(await exchange.digest(to_chat, body, fields), ChatBody)
    tokens = await answering.tokenize(
        exchange,
        answering.fleet.find(chat.model),
        await exchange.digest(chat.chat, answering.settings),
    )
    await exchange.respond({"input_tokens": len(tokens)})
