"""Reads the images, audio, video and files in a conversation.

A plain document becomes its text, and media becomes a reference that the serving layer loads.
A client sends its whole history with every request, so rejecting what the model cannot read would
end the conversation for good. Only the message that the user has just written is rejected for one,
because the user can still change that message, and would otherwise believe that the model saw the
picture.
"""

import base64
import codecs
import email.message
import mimetypes
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.media import MediaKind
from dyn_cli.frontend.media.source import MediaSource
from dyn_cli.frontend.validation import Json

ATTACHMENT_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_embeds"), "image"),
    "computer_screenshot": "image",
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("file", "input_file", "document", "container_upload"), "file"),
}
"""The content part types of all the APIs that hold an attachment, and what each one holds."""

_TEXT_SUBTYPES = ("json", "xml", "yaml", "toml", "javascript", "x-yaml", "x-sh")
_MAX_LABEL_CHARS = 100


class AttachmentText(str):
    """Text that stands for an attachment, and so must not run into the text next to it."""

    __slots__ = ()


class MediaAttachment(AttachmentText):
    """An image, recording or video. Its text is the note for a model that cannot read it."""

    source: MediaSource


def separate_attachments(texts: Sequence[str]) -> list[str]:
    """Add a line break around a document or note. Many templates join parts with nothing."""
    separated = list(map(str, texts))
    for n, (text, following) in enumerate(pairwise(texts)):
        if AttachmentText in (type(text), type(following)):
            separated[n] = text if text.endswith("\n") else f"{text}\n"
    return separated


def find_new_user_message(roles: Sequence[object]) -> int | None:
    """Return the index of the message that the user has just written, if the chat ends with one.

    `roles` has the role of each message, with `tool` for a tool result. User messages that follow a
    tool result do not count: agents put a tool's picture there, if the result cannot hold it.
    """
    latest = None
    for index in reversed(range(len(roles))):
        if roles[index] == "tool":
            return None
        if roles[index] == "assistant":
            break
        if roles[index] == "user" and latest is None:
            latest = index
    return latest


def read_attachment(part: Json, path: str, *, in_history: bool) -> str:
    """Return the text of a plain document, a `MediaAttachment`, or else a note.

    Unless the part is `in_history`, an attachment that needs a note raises `InvalidRequest`
    instead.
    """
    kind, name = ATTACHMENT_KINDS[part["type"]], _get_file_name(part)
    text = _read_document(part, path, in_history=in_history) if kind == "file" else None
    if text is not None:
        context = part.get("context")
        lines = (name, context if isinstance(context, str) else "", text)
        return AttachmentText("\n".join(filter(None, lines)))
    note = build_omission_note(f"{kind} {name}" if name else kind)
    url = _find_media_url(part)
    if url is not None and kind != "file":
        media = MediaAttachment(note)
        media.source = MediaSource(cast(MediaKind, kind), url, path, part["type"], in_history)
        return media
    if in_history:
        return note
    problem = "holds no plain text" if kind == "file" else "has no URL and no base64 data"
    # Claude Code removes the image and carries on if it finds "Could not process image".
    raise InvalidRequest(
        f"Could not process {kind}: {path} is of type {part['type']!r}, and {problem}. Remove it, "
        "or send its content in the request.",
        path,
    )


def build_omission_note(label: str) -> str:
    """Return the text that tells the model what was left out of the conversation."""
    return AttachmentText(f"[Omitted: {label[:_MAX_LABEL_CHARS]}. This model cannot read it.]")


def _get_file_name(part: Json) -> str | None:
    match part:
        case {"title": str(name)} | {"filename": str(name)} | {"file": {"filename": str(name)}}:
            return name
    return None


def _find_media_url(part: Json) -> str | None:
    """Return the URL of a media part of any API. Bare base64 becomes a `data:` URL."""
    for key in ("image_url", "audio_url", "video_url", "input_audio", "source"):
        match part.get(key):
            case str(url) | {"url": str(url)}:
                return url
            case {"data": str(data)}:
                return data if data.startswith("data:") else f"data:;base64,{data}"
    return None


def _read_document(part: Json, path: str, *, in_history: bool) -> str | None:
    """Return the text of a file that the request holds in full, or None if it has none."""
    match part:
        case {"source": {"type": "text", "data": str(text)} | {"content": str(text)}}:
            return text
        case {"source": {"type": "content", "content": list(blocks)}}:
            return "\n".join(
                _read_document_block(block, f"{path}.source.content[{n}]", in_history=in_history)
                for n, block in enumerate(blocks)
            )
        case {"source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return _decode_text(data, media_type)
        case {"file_data": str(data)} | {"file": {"file_data": str(data)}}:
            if data.startswith("data:"):
                media_type, _, data = data.removeprefix("data:").partition(",")
            else:
                media_type = mimetypes.guess_type(_get_file_name(part) or "")[0] or ""
            return _decode_text(data, media_type)
    return None


def _read_document_block(block: object, path: str, *, in_history: bool) -> str:
    match block:
        case {"text": str(text)}:
            return text
    return read_attachment({"type": "image"}, path, in_history=in_history)  # the only other type


def _decode_text(base64_data: str, media_type: str) -> str | None:
    """Return the text of a file, or None if the file is binary or damaged."""
    header = email.message.Message()
    header["content-type"] = media_type  # a missing type counts as text/plain
    subtype = header.get_content_subtype().rpartition("+")[2]
    if header.get_content_maintype() != "text" and subtype not in _TEXT_SUBTYPES:
        return None
    try:
        data = base64.b64decode(base64_data)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else header.get_content_charset("utf-8"))
        text.encode()  # some codecs can produce lone surrogates, which no tokenizer takes
    except (ValueError, LookupError):
        return None
    return None if "\0" in text else text.removeprefix("\ufeff")
