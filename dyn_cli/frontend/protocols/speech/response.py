"""Writes a transcript in each of OpenAI's response formats."""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec

from dyn_cli.frontend.serving.transcription import Segment
from dyn_cli.frontend.validation import Json

ResponseFormat = Literal["json", "text", "verbose_json", "srt", "vtt"]


def join_text(segments: Sequence[Segment]) -> str:
    return "".join(segment.text for segment in segments).strip()


def render_transcript(
    response_format: ResponseFormat, segments: Sequence[Segment], summary: Json
) -> tuple[bytes, str]:
    """Return the body and its content type. `summary` has the task, language and duration."""
    if response_format in ("text", "srt", "vtt"):
        text = join_text(segments) + "\n"
        if response_format != "text":
            text = _render_subtitles(segments, is_vtt=response_format == "vtt")
        return text.encode(), "text/plain; charset=utf-8"
    body: Json = {
        "text": join_text(segments),
        "usage": {"type": "duration", "seconds": math.ceil(summary["duration"])},
    }
    if response_format == "verbose_json":
        body |= summary
        body["segments"] = [
            {"id": n, "start": start_s, "end": end_s, "text": text, "tokens": token_ids}
            for n, (start_s, end_s, text, token_ids) in enumerate(segments)
        ]
    return msgspec.json.encode(body), "application/json"


def _render_subtitles(segments: Sequence[Segment], *, is_vtt: bool) -> str:
    def format_time(time_s: float) -> str:
        seconds, milliseconds = divmod(round(time_s * 1000), 1000)
        clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        return f"{clock}{'.' if is_vtt else ','}{milliseconds:03}"

    cues = [
        f"{format_time(each.start_s)} --> {format_time(each.end_s)}\n{each.text.strip()}\n\n"
        for each in segments
    ]
    if is_vtt:
        return "WEBVTT\n\n" + "".join(cues)
    return "".join(f"{n}\n{cue}" for n, cue in enumerate(cues, 1))
