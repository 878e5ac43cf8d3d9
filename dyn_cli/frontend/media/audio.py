"""Decodes audio files with FFmpeg, and cuts long recordings. Call these functions on a thread."""

import hashlib
import io
import sys
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby

from dyn_cli.core.media import MediaItem, encode_wav
from dyn_cli.core.model_tasks import AUDIO_SAMPLE_RATE
from dyn_cli.frontend.media.source import MediaProblem

BYTES_PER_SECOND = 2 * AUDIO_SAMPLE_RATE

# FFmpeg also has playlist formats, through which a client's file could open other files and URLs.
_CONTAINERS = "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff,amr,asf,caf,mpeg,avi"
_PAUSE_SEARCH_BYTES = 5 * BYTES_PER_SECOND
_PAUSE_BYTES = BYTES_PER_SECOND // 5


def decode_samples(data: bytes, max_duration_s: float) -> bytes:
    """Return the first audio track as mono 16-bit samples at `AUDIO_SAMPLE_RATE`."""
    try:
        import av
    except ImportError as error:
        raise MediaProblem(
            f"needs dyn's `audio` extra. Run `pip install av` for {sys.executable}"
        ) from error
    samples = bytearray()

    def decode_frames(file: av.container.InputContainer) -> Iterator[av.AudioFrame]:
        # Like any player, skip a damaged packet, or the tags between two joined files.
        for packet in file.demux(file.streams.audio[0]):
            with suppress(av.InvalidDataError):
                yield from packet.decode()

    try:
        options = {"format_whitelist": _CONTAINERS}
        with av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore") as file:
            runs = groupby(decode_frames(file), lambda f: (f.format.name, f.layout.name, f.rate))
            for _, frames in runs:  # A resampler takes only one format.
                resampler = av.AudioResampler("s16", "mono", AUDIO_SAMPLE_RATE)
                for part in chain.from_iterable(map(resampler.resample, chain(frames, [None]))):
                    samples.extend(memoryview(part.planes[0])[: 2 * part.samples])
                    if len(samples) > max_duration_s * BYTES_PER_SECOND:
                        raise MediaProblem(
                            f"is longer than {max_duration_s:g} s (--dyn-max-audio-duration)"
                        )
    except (av.FFmpegError, IndexError, ValueError, OSError) as error:
        raise MediaProblem(
            "is damaged, or has no audio in a format such as WAV, MP3, FLAC, Ogg, MP4 or WebM"
        ) from error
    if not samples:
        raise MediaProblem("has no sound in it")
    return bytes(samples)


def build_audio_item(samples: bytes, param: str) -> MediaItem:
    data = encode_wav(samples)
    return MediaItem(kind="audio", data=data, digest=hashlib.sha256(data).hexdigest(), param=param)


def find_windows(samples: bytes, max_duration_s: int) -> list[range]:
    """Divide a recording at pauses, so that few words are cut. The ranges count bytes."""
    windows, start, max_bytes = [], 0, max_duration_s * BYTES_PER_SECOND

    def measure_loudness(position: int) -> int:
        return sum(map(abs, array("h", samples[position : position + _PAUSE_BYTES])[::4]))

    while len(samples) - start > max_bytes:
        limit = start + max_bytes
        pauses = range(limit - _PAUSE_BYTES, limit - _PAUSE_SEARCH_BYTES, -_PAUSE_BYTES // 2)
        end = min(pauses, key=measure_loudness) + _PAUSE_BYTES // 2
        windows.append(range(start, end))
        start = end
    return [*windows, range(start, len(samples))]
