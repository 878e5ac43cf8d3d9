"""The handlers of /v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec import Struct

from dyn_cli.core.errors import DynError, InvalidRequest
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.media.audio import BYTES_PER_SECOND, decode_samples
from dyn_cli.frontend.media.source import MediaProblem
from dyn_cli.frontend.protocols.common.handler import ApiHandler, build_request_context
from dyn_cli.frontend.protocols.speech.response import ResponseFormat, join_text, render_transcript
from dyn_cli.frontend.serving.transcription import Transcriber, TranscriptionRequest
from dyn_cli.frontend.validation import Json, convert_fields

_SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_UNSUPPORTED = {
    "timestamp_granularities[]": ("segment",),
    "timestamp_granularities": ("segment",),
    "chunking_strategy": ("auto",),
    "to_language": ("en",),
    **dict.fromkeys(("include[]", "known_speaker_names[]", "known_speaker_references[]"), ()),
}


class _SpeechFields(Struct):
    """The form's fields, apart from the file and the sampling parameters."""

    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: ResponseFormat = "json"
    stream: Literal["true", "false", "True", "False"] = "false"


@dataclass(frozen=True, slots=True)
class SpeechRoutes:
    """The handlers that turn a recording into text."""

    api: ApiHandler

    async def transcribe(self, http: HttpContext) -> None:
        await self._respond(http, "transcribe")

    async def translate(self, http: HttpContext) -> None:
        await self._respond(http, "translate")

    async def _respond(self, http: HttpContext, task: Literal["transcribe", "translate"]) -> None:
        form = await http.read_form()
        given = {name: value for name, value in form.fields.items() if value}
        known = {*_SpeechFields.__struct_fields__, *_SAMPLING_FIELDS, "file"}
        self.api.validator.check(given, known, _UNSUPPORTED)
        fields = convert_fields(given, _SpeechFields)
        is_streamed = fields.stream.lower() == "true"
        has_timestamps = fields.response_format not in ("json", "text")
        if is_streamed and has_timestamps:
            raise InvalidRequest("stream needs a response_format of json or text.", "stream")
        self.api.service.registry.find_for("transcribe", fields.model)  # before the slow decoding
        request = TranscriptionRequest(
            model=fields.model,
            samples=await self._decode_file(http, form.files.get("file")),
            task=task,
            language=fields.language,
            prompt=fields.prompt,
            has_timestamps=has_timestamps,
            sampling={"temperature": 0} | _read_sampling(given),
        )
        transcriber = Transcriber(self.api.service, request, build_request_context(http))
        if is_streamed:
            await _stream(http, transcriber)
            return
        segments = [segment async for segment in transcriber.transcribe()]
        duration_s = len(request.samples) / BYTES_PER_SECOND
        summary = {"task": task, "language": transcriber.language, "duration": duration_s}
        await http.respond_bytes(*render_transcript(fields.response_format, segments, summary))

    async def _decode_file(self, http: HttpContext, data: bytes | None) -> bytes:
        if data is None:
            raise InvalidRequest(
                "The form lacks a file. With curl, add -F file=@speech.mp3.", "file"
            )
        max_duration_s = self.api.service.limits.max_audio_duration_s
        try:
            samples = await asyncio.to_thread(decode_samples, data, max_duration_s)
        except MediaProblem as problem:
            raise InvalidRequest(f"The file {problem}.", "file") from problem
        http.memory.grow(len(samples))
        return samples


def _read_sampling(given: dict[str, str]) -> Json:
    sampling = {}
    for name in given.keys() & _SAMPLING_FIELDS:
        try:
            sampling[name] = msgspec.convert(given[name], int | float, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"{name} must be a number.", name) from error
    return sampling


async def _stream(http: HttpContext, transcriber: Transcriber) -> None:
    """Send OpenAI's transcript events, with one delta for each window of the recording."""

    def encode(event: object) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(event)

    def render_error(error: DynError) -> bytes:
        return encode(http.render_error(error)[1])

    segments, sent = [], ""
    async with aclosing(transcriber.transcribe()) as found:
        async for segment in found:
            if http.status is None:
                http.begin_stream("text/event-stream", render_error)
            segments.append(segment)
            delta = join_text(segments).removeprefix(sent)
            sent += delta
            http.write_nowait(encode({"type": "transcript.text.delta", "delta": delta}))
    if http.status is None:
        http.begin_stream("text/event-stream", render_error)
    await http.finish(encode({"type": "transcript.text.done", "text": sent}))
