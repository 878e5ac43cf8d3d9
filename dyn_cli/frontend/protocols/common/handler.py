"""Connects an API to the serving layer: runs a parsed request, and writes its HTTP response."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import DynError
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.http.keep_alive import SilenceTimer
from dyn_cli.frontend.http.sse import KEEP_ALIVE_BY_CONTENT_TYPE
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.serving.generation import Generation
from dyn_cli.frontend.serving.held_output import ChoiceDelta
from dyn_cli.frontend.serving.request import GenerationRequest, RequestContext
from dyn_cli.frontend.serving.service import GenerationService
from dyn_cli.frontend.threads import run_by_size
from dyn_cli.frontend.validation import Json

Parsed = TypeVar("Parsed")

_MAX_INLINE_VALUES = 2**12  # rendering more tokens and logprobs would stall other clients' streams


class ResponseWriter(Protocol):
    """Renders one generation in one API's format, either as a `body` or as a stream."""

    @property
    def stream_content_type(self) -> str | None:
        """The content type of the stream, or None if the response is not streamed."""

    def body(self, deltas: Sequence[ChoiceDelta]) -> object:
        """Return the JSON of a response that is not streamed, given all of its deltas."""

    def stream_start(self) -> bytes: ...

    def stream_delta(self, part: ChoiceDelta) -> bytes:
        """Return the events for the next delta. This runs for every token, so keep it short."""

    def stream_end(self) -> bytes: ...

    def stream_error(self, error: DynError) -> bytes:
        """Return the bytes that end a failed stream, in place of `stream_end`."""


Writer = TypeVar("Writer", bound=ResponseWriter)


class ApiHandler:
    """The two steps of every API's handlers: `parse` the body, then `generate` the response."""

    def __init__(self, service: GenerationService, settings: ApiSettings) -> None:
        self.service = service
        self.settings = settings
        self.validator = FieldValidator(strict=settings.strict_fields)

    async def parse(
        self,
        http: HttpContext,
        parser: Callable[[Json, FieldValidator, ApiSettings], Parsed],
        fields: Json,
    ) -> Parsed:
        """Call one of the APIs' `parse_*` functions, on a thread if the body is large."""
        return await http.run_blocking(parser, fields, self.validator, self.settings)

    async def generate(
        self,
        http: HttpContext,
        request: GenerationRequest,
        make_writer: Callable[[Generation], Writer],
        *,
        ping: bytes = b"",
        before_end: Callable[[Writer], Awaitable[None]] | None = None,
    ) -> None:
        """Run `request` and write its response. A client that disconnects aborts it.

        `ping` is the API's own event for a silent stream, if it has one.
        `before_end` runs once the writer has every delta, and before the client gets the end.
        """
        with await self.service.generate(request, build_request_context(http)) as generation:
            try:
                writer = make_writer(generation)
                content_type = writer.stream_content_type
                if content_type is None:
                    deltas = await generation.wait()
                    _set_routing_headers(http, generation)
                    num_values = generation.held.num_logprobs + generation.usage.completion_tokens
                    if num_values > _MAX_INLINE_VALUES:
                        body = await run_by_size(http.memory.size, writer.body, deltas)
                    else:
                        body = writer.body(deltas)
                    deltas.clear()  # encoding the body takes as much memory again
                    if before_end:
                        await before_end(writer)
                    await http.respond(body)
                else:
                    await self._stream(http, generation, writer, content_type, ping, before_end)
            except Exception:
                _set_routing_headers(http, generation)
                raise

    async def _stream(
        self,
        http: HttpContext,
        generation: Generation,
        writer: Writer,
        content_type: str,
        ping: bytes,
        before_end: Callable[[Writer], Awaitable[None]] | None,
    ) -> None:
        def begin() -> bytes:
            # The headers wait for the first output or keep-alive, so that a rejection that
            # comes before then is still a 4xx.
            _set_routing_headers(http, generation)
            http.begin_stream(content_type, writer.stream_error)
            return writer.stream_start()

        def write(part: ChoiceDelta) -> None:
            if http.status is None:
                http.write_nowait(begin() + writer.stream_delta(part))
                return
            events = writer.stream_delta(part)
            if events:
                http.write_nowait(events)

        def write_keep_alive() -> None:
            try:
                http.write_nowait((begin() if http.status is None else b"") + keep_alive)
            except Exception as error:  # it must fail this request, and not the timer
                generation.fail(error)

        keep_alive = ping or KEEP_ALIVE_BY_CONTENT_TYPE[content_type]
        interval_s = self.settings.sse_keep_alive_interval
        timer = SilenceTimer(http, interval_s, write_keep_alive) if interval_s else None
        try:
            last_deltas = await generation.stream(write)
        finally:
            if timer:
                timer.cancel()
        start = begin() if http.status is None else b""
        events = start + b"".join(map(writer.stream_delta, last_deltas))
        if before_end:
            await before_end(writer)
        await http.finish(events + writer.stream_end())


def build_request_context(http: HttpContext) -> RequestContext:
    return RequestContext(
        http.request_id,
        http.body_bytes,
        http.arrived_at,
        http.api_key_index,
        http.memory,
        http.record,
    )


def _set_routing_headers(http: HttpContext, generation: Generation) -> None:
    route, headers = generation.route, http.response_headers
    if route:
        headers["x-dyn-worker"] = route.target.worker
        headers["x-dyn-dp-rank"] = str(route.target.dp_rank)
        headers["x-dyn-expected-cached-tokens"] = str(route.cached_tokens)
        version = generation.sequences[0].weight_version
        if version:
            headers["x-dyn-weight-version"] = version
