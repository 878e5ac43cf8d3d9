"""The handlers of /v1/responses."""

from functools import partial

from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.errors import as_sent
from dyn_cli.frontend.protocols.common.fields import convert
from dyn_cli.frontend.protocols.openai.request import ChatBody, to_completion
from dyn_cli.frontend.protocols.responses.request import NAMES, read_body, to_chat
from dyn_cli.frontend.protocols.responses.response import ResponsesWriter
from dyn_cli.frontend.serving.service import GenerationService


async def create(answering: GenerationService, exchange: HttpContext) -> None:
    fields = await exchange.json()
    body = await exchange.digest(read_body, fields, answering.screen)
    chat = await exchange.digest(to_chat, body, fields)
    writer = partial(ResponsesWriter, body, fields, exchange.id)
    with as_sent(NAMES):
        await answering.answer(
            exchange,
            await exchange.digest(to_completion, convert(chat, ChatBody), chat, answering.settings),
            writer,
        )


async def input_tokens(answering: GenerationService, exchange: HttpContext) -> None:
    fields = await exchange.json()
    body = await exchange.digest(read_body, fields, answering.screen)
    chat = convert(await exchange.digest(to_chat, body, fields), ChatBody)
    with as_sent(NAMES):
        tokens = await answering.tokenize(
            exchange,
            answering.fleet.find(chat.model),
            await exchange.digest(chat.chat, answering.settings),
        )
    await exchange.respond({"object": "response.input_tokens", "input_tokens": len(tokens)})
