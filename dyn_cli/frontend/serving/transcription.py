"""Transcribes a recording of any length with Whisper, which hears 30 seconds at a time."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Literal, NamedTuple

from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Prompt, Text
from dyn_cli.core.tasks import wait_all
from dyn_cli.frontend.media.audio import BYTES_PER_SECOND, build_audio_item, find_windows
from dyn_cli.frontend.serving.request import GenerationRequest, RequestContext
from dyn_cli.frontend.serving.service import GenerationService
from dyn_cli.frontend.validation import Json

_WINDOW_S = 30
_PARALLEL_WINDOWS = 8
_SECONDS_PER_TIMESTAMP = 0.02
_MAX_PROMPT_CHARS = 4096


class TranscriptionRequest(Struct, frozen=True, kw_only=True):
    """A client's request for the text of one recording."""

    model: str | None
    samples: bytes
    """The recording, as `decode_samples` returns it."""
    task: Literal["transcribe", "translate"]
    language: str | None = None
    prompt: str = ""
    has_timestamps: bool = False
    sampling: Json = {}


class Segment(NamedTuple):
    """A stretch of speech. Without timestamps, it is a whole window."""

    start_s: float
    end_s: float
    text: str
    token_ids: list[int]


class Transcriber:
    """Runs one `TranscriptionRequest`. Its windows are separate requests to the workers."""

    def __init__(
        self, service: GenerationService, request: TranscriptionRequest, context: RequestContext
    ) -> None:
        self._service = service
        self._request = request
        self._context = context
        self._model = service.registry.find_for("transcribe", request.model)
        assert self._model.card.whisper
        self._tokens = self._model.card.whisper
        self.language = (request.language or "").strip().lower().partition("-")[0]
        """The language that is spoken. `transcribe` detects it if the request names none."""

    async def transcribe(self) -> AsyncGenerator[Segment, None]:
        """Yield the recording's segments in order."""
        windows = await asyncio.to_thread(find_windows, self._request.samples, _WINDOW_S)
        prompt = await self._build_prompt(windows[0])
        for start in range(0, len(windows), _PARALLEL_WINDOWS):
            group = windows[start : start + _PARALLEL_WINDOWS]
            sampling = self._request.sampling
            outputs = await wait_all(*(self._generate(prompt, each, sampling) for each in group))
            for window, token_ids in zip(group, outputs, strict=True):
                for segment in await self._read_segments(window, token_ids):
                    yield segment

    async def _build_prompt(self, first_window: range) -> list[int]:
        request, tokens, prompt = self._request, self._tokens, []
        if request.prompt.strip():
            text = Text(f" {request.prompt.strip()[-_MAX_PROMPT_CHARS:]}", add_special_tokens=False)
            encoded = await self._model.preprocessor.encode(text, len(text.text), None)
            words = [token_id for token_id in encoded.token_ids if token_id < tokens.start - 1]
            prompt = [tokens.previous_text, *words[1 - self._model.context_length // 2 :]]
        prompt.append(tokens.start)
        if tokens.languages and not self.language:
            codes = {token_id: code for code, token_id in tokens.languages.items()}
            sampling = {"max_tokens": 1, "temperature": 0, "allowed_token_ids": list(codes)}
            self.language = codes[(await self._generate([tokens.start], first_window, sampling))[0]]
        self.language = self.language or "en"
        if self.language not in (tokens.languages or ["en"]):
            known = ", ".join(sorted(tokens.languages or ["en"]))
            raise InvalidRequest(f"language must be one of these codes: {known}.", "language")
        if tokens.languages:
            prompt += [tokens.languages[self.language], tokens.tasks[request.task]]
        # The first timestamp, 0.00, makes the model go on writing timestamps.
        return [
            *prompt,
            tokens.no_timestamps + 1 if request.has_timestamps else tokens.no_timestamps,
        ]

    async def _generate(self, prompt: list[int], window: range, sampling: Json) -> list[int]:
        request = GenerationRequest(
            model=self._request.model,
            sources=[Prompt(prompt)],
            recording=build_audio_item(self._request.samples[window.start : window.stop], "file"),
            sampling=sampling,
            clamp_max_tokens=True,
        )
        with await self._service.generate(request, self._context) as generation:
            return [n for part in await generation.wait() for n in part.delta.token_ids]

    async def _read_segments(self, window: range, token_ids: list[int]) -> list[Segment]:
        """Cut a window's output at its timestamps, and leave out the other special tokens."""
        offset_s, end_s = window.start / BYTES_PER_SECOND, window.stop / BYTES_PER_SECOND
        first_timestamp, first_special = self._tokens.no_timestamps + 1, self._tokens.start - 1
        segments, start_s = [], offset_s
        words: list[int] = []

        async def close_segment(at_s: float) -> None:
            text = await self._model.preprocessor.decode(words) if words else ""
            if text.strip():
                segments.append(Segment(round(start_s, 2), round(at_s, 2), text, list(words)))
            words.clear()

        for token_id in token_ids:
            if token_id >= first_timestamp:
                time_s = offset_s + (token_id - first_timestamp) * _SECONDS_PER_TIMESTAMP
                time_s = min(max(time_s, start_s), end_s)
                await close_segment(time_s)
                start_s = time_s
            elif token_id < first_special:
                words.append(token_id)
        await close_segment(end_s)
        return segments
