"""The handler of /invocations."""

from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from dyn_cli.config.http import ApiSettings
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.errors import as_sent, openai_error
from dyn_cli.frontend.http.sse import EVENTS, JSON_LINES, Framing
from dyn_cli.frontend.protocols.common.fields import Json, convert
from dyn_cli.frontend.protocols.lmi import request
from dyn_cli.frontend.protocols.lmi.response import Form, LmiWriter, show_generation_error
from dyn_cli.frontend.protocols.openai.request import ChatBody, TextBody, to_completion
from dyn_cli.frontend.protocols.openai.routes import OpenAIRoutes
from dyn_cli.frontend.serving.service import GenerationService


@dataclass(frozen=True, slots=True)
class LmiRoutes:
    answering: GenerationService
    openai: OpenAIRoutes
    settings: ApiSettings

    async def invoke(self, exchange: HttpContext) -> None:
        fields = await exchange.json()
        if name := exchange.path_params.get("name"):
            fields["model"] = name
        if "inputs" in fields or not fields.keys() & {"prompt", "messages"}:
            await self._generate(exchange, fields)
        else:
            exchange.show_error = openai_error
            kind = TextBody if "prompt" in fields else ChatBody
            await self.openai.complete(exchange, fields, kind, self._framing)

    @property
    def _framing(self) -> Framing:
        default = EVENTS if self.settings.tgi_compat else JSON_LINES
        return {"sse": EVENTS, "jsonlines": JSON_LINES}.get(self.settings.lmi_formatter, default)

    async def _generate(self, exchange: HttpContext, fields: Json) -> None:
        payload = request.read_payload(fields, self.answering.screen)
        exchange.show_error = show_generation_error
        parameters = request.read_parameters(payload, self.answering.screen)
        streams = (
            self.settings.lmi_formatter != "json" if payload.stream is None else payload.stream
        )
        form = Form(
            inputs=payload.inputs,
            parameters=parameters,
            framing=self._framing if streams else None,
            tgi=self.settings.tgi_compat,
        )
        text = request.to_completions(payload, parameters, streams=streams)
        with as_sent(request.names_as_sent(payload)):
            await self._answer(exchange, text, form)

    async def _answer(self, exchange: HttpContext, text: Json, form: Form) -> None:
        body, alternatives = convert(text, TextBody), form.parameters.alternatives
        engines = self.answering.fleet.find(body.model).engines
        can_score = not any("logprobs" in engine.refusals for engine in engines)
        if alternatives or (can_score and (form.framing or form.details or body.n > 1)):
            body = convert(text | {"logprobs": alternatives}, TextBody)
        completion = await exchange.digest(to_completion, body, text, self.settings)
        completion = replace(completion, default_max_tokens=request.DEFAULT_MAX_TOKENS)
        await self.answering.answer(exchange, completion, partial(LmiWriter, form))
