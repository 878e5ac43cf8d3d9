"""The handler of /invocations and /predictions/{name}."""

from functools import partial

from msgspec.structs import replace

from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.errors import render_openai_error
from dyn_cli.frontend.http.sse import JSON_LINES, SSE
from dyn_cli.frontend.protocols.common.handler import ApiHandler
from dyn_cli.frontend.protocols.lmi.request import parse_lmi_request, read_payload
from dyn_cli.frontend.protocols.lmi.response import LmiWriter, render_generation_error
from dyn_cli.frontend.protocols.openai.routes import OpenAIRoutes
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.validation import Json


class LmiRoutes:
    """Serves LMI's own bodies, and passes those with `messages` or `prompt` to OpenAI's routes."""

    def __init__(self, api: ApiHandler) -> None:
        self._api = api
        self._openai = OpenAIRoutes(api)
        default = SSE if api.settings.tgi_compat else JSON_LINES
        framings = {"sse": SSE, "jsonlines": JSON_LINES}
        self._framing = framings.get(api.settings.lmi_formatter, default)

    async def invoke(self, http: HttpContext) -> None:
        fields = await http.read_json()
        if http.path_params.get("name"):
            fields["model"] = http.path_params["name"]
        if "inputs" in fields or not fields.keys() & {"prompt", "messages"}:
            await self._respond_to_inputs(http, fields)
            return
        http.render_error = render_openai_error
        if "prompt" in fields:
            await self._openai.respond_to_prompt(http, fields, self._framing)
        else:
            await self._openai.respond_to_chat(http, fields, self._framing)

    async def _respond_to_inputs(self, http: HttpContext, fields: Json) -> None:
        api = self._api
        payload = read_payload(fields, api.validator)
        http.render_error = render_generation_error
        options, request = await http.run_blocking(
            parse_lmi_request, payload, api.validator, api.settings
        )
        if options.stream or options.details or request.n > 1:  # such responses list their tokens
            request = self._add_logprobs_if_supported(request)
        await api.generate(http, request, partial(LmiWriter, options, self._framing))

    def _add_logprobs_if_supported(self, request: GenerationRequest) -> GenerationRequest:
        """Ask for each token's logprob, unless an engine lacks them. Tokens then show null."""
        engines = self._api.service.registry.find_for("generate", request.model).engines
        if request.sampling["logprobs"] or any("logprobs" in e.refusals for e in engines):
            return request
        return replace(request, sampling={**request.sampling, "logprobs": 0})
