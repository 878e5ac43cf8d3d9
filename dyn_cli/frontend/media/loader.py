"""Turns the media URLs of one request into `MediaItem` records, within the server's limits."""

import asyncio
import binascii
import hashlib
import os.path
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from msgspec.structs import replace

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.media import MediaAccess, MediaItem
from dyn_cli.core.sizes import format_size
from dyn_cli.core.tasks import run_in_thread, wait_all
from dyn_cli.frontend.media.audio import build_audio_item, decode_samples
from dyn_cli.frontend.media.source import MediaProblem, MediaSource
from dyn_cli.frontend.memory_budget import MemoryReservation
from dyn_cli.frontend.validation import check_count

_BASE64_CHUNK_CHARS = 2**17  # each call on a chunk holds the GIL
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_MAX_PARALLEL_LOADS = 8
_VIDEO_SIGNATURES = ((4, b"ftyp"), (0, b"\x1a\x45\xdf\xa3"), (8, b"AVI "))  # MP4, WebM and AVI


class MediaLoader:
    """Loads the media of one request. Each URL is loaded once, however often it is asked for."""

    def __init__(self, limits: RequestLimits, memory: MemoryReservation) -> None:
        self._limits = limits
        self._memory = memory
        self._items: dict[tuple[str, str], MediaItem] = {}
        self._num_bytes = 0

    async def load(self, sources: Sequence[MediaSource], access: MediaAccess) -> list[MediaItem]:
        """Return an item for each source, or raise an `InvalidRequest` that names a bad one."""
        limits = self._limits
        flag, path = "--dyn-max-media-items", sources[-1].path
        check_count(len(sources), limits.max_media_items, "media items", path, flag)
        deadline = asyncio.get_running_loop().time() + limits.media_timeout_s
        slots = asyncio.Semaphore(_MAX_PARALLEL_LOADS)

        async def load_one(source: MediaSource) -> None:
            try:
                async with slots:
                    data = await self._read(source.url, access, deadline)
                    item = await asyncio.to_thread(self._build_item, source, data)
                self._count_bytes(max(0, len(item.data) - len(data)))
            except MediaProblem as problem:
                raise source.build_error(str(problem).rstrip(".")) from problem
            self._items[source.kind, source.url] = item

        unique = {(source.kind, source.url): source for source in reversed(sources)}
        await wait_all(*(load_one(each) for key, each in unique.items() if key not in self._items))
        items = [replace(self._items[each.kind, each.url], param=each.path) for each in sources]
        if sum(len(item.data) for item in items) > limits.max_media_size:  # Repeats count too.
            raise sources[-1].build_error(self._describe_size_limit())
        return items

    async def _read(self, url: str, access: MediaAccess, deadline: float) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            data = await asyncio.to_thread(_decode_data_url, url)
            self._count_bytes(len(data))
            return data
        try:
            async with asyncio.timeout_at(deadline):
                if scheme in ("http", "https"):
                    from dyn_cli.frontend.media.download import download  # httpx is slow to import

                    return await download(url, access.domains, self._count_bytes)
                if scheme == "file":
                    path, size = await run_in_thread(_find_local_file, url, access.directory)
                    self._count_bytes(size)
                    return await run_in_thread(path.read_bytes)
        except TimeoutError as error:
            timeout_s = self._limits.media_timeout_s
            raise MediaProblem(f"did not load in {timeout_s:g} s (--dyn-media-timeout)") from error
        except (OSError, ValueError) as error:
            raise MediaProblem(f"cannot be read: {getattr(error, 'strerror', error)}") from error
        raise MediaProblem("needs a URL that begins with data:, http://, https:// or file://")

    def _count_bytes(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > self._limits.max_media_size:
            raise MediaProblem(self._describe_size_limit())
        self._memory.grow(num_bytes)

    def _describe_size_limit(self) -> str:
        limit = format_size(self._limits.max_media_size)
        return f"takes the request's media over {limit} (--dyn-max-media-size)"

    def _build_item(self, source: MediaSource, data: bytes) -> MediaItem:
        if not data:
            raise MediaProblem("is empty")
        if source.kind == "audio":
            samples = decode_samples(data, self._limits.max_audio_duration_s)
            return build_audio_item(samples, source.path)
        # Engines give a video to FFmpeg, which would follow the addresses in a playlist.
        is_video = any(data.startswith(signature, at) for at, signature in _VIDEO_SIGNATURES)
        if source.kind == "video" and not is_video:
            raise MediaProblem("is not an MP4, WebM or AVI file")
        return MediaItem(
            kind=source.kind,
            data=data,
            digest=hashlib.sha256(data).hexdigest(),
            max_pixels=self._limits.max_image_pixels,
        )


def _decode_data_url(url: str) -> bytes:
    """Decode a `data:` URL. Its base64 may be wrapped, URL-safe, percent-encoded or unpadded."""
    start = url.find(",") + 1
    if not url[:start].lower().endswith(";base64,"):
        raise MediaProblem("has a data: URL that does not begin like data:image/png;base64,")
    if "%" in url:
        url, start = unquote_to_bytes(url[start:]).decode("latin-1"), 0
    chunks, rest = [], b""
    try:
        for position in range(start, len(url), _BASE64_CHUNK_CHARS):
            text = url[position : position + _BASE64_CHUNK_CHARS].encode("ascii")
            rest += text.translate(_FROM_URL_SAFE, b" \t\r\n=")
            whole = len(rest) - len(rest) % 4
            chunks.append(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole:]
        chunks.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError as error:
        raise MediaProblem("is not valid base64") from error
    return b"".join(chunks)


def _find_local_file(url: str, directory: str | None) -> tuple[Path, int]:
    """Return the file that a `file:` URL names and its size, if it is inside `directory`."""
    if directory is None:
        raise MediaProblem(
            "is a local file, and dyn was started without --allowed-local-media-path"
        )
    path = Path(os.path.realpath(unquote(urlsplit(url).path)))
    if not path.is_relative_to(os.path.realpath(directory)):
        raise MediaProblem("is outside --allowed-local-media-path")
    if not path.is_file():
        raise MediaProblem("names a file that does not exist")
    return path, path.stat().st_size
