"""Replaces the media parts of a conversation with placeholders, or with notes."""

from collections.abc import Mapping

from msgspec.structs import replace

from dyn_cli.core.media import MediaKind, MediaPlaceholder
from dyn_cli.core.processing import Chat
from dyn_cli.frontend.media.source import MediaSource
from dyn_cli.frontend.validation import Json
from dyn_cli.processing.chat.tool_results import order_results

_ROLES_WITH_MEDIA = ("user", "tool")


def has_media_parts(chat: Chat) -> bool:
    contents = (message["content"] for message in chat.messages)
    return any("source" in part for parts in contents if type(parts) is list for part in parts)


def take_media_sources(
    chat: Chat, placeholders: Mapping[MediaKind, MediaPlaceholder]
) -> tuple[Chat, list[MediaSource]]:
    """Return the chat as a preprocessor takes it, and its media in the order of the prompt.

    An item of a kind without a placeholder becomes a note, unless the user has just sent it.
    """
    sources: list[MediaSource] = []

    def convert_parts(given: list[Json], takes_media: bool) -> list[Json]:
        parts: list[Json] = []
        for part in given:
            source: MediaSource | None = part.get("source")
            if source is None:
                parts.append(part)
            elif takes_media and source.kind in placeholders:
                sources.append(source)
                parts.append({"type": source.kind, "text": placeholders[source.kind].text})
            elif source.in_history:
                # Many templates join parts with nothing between them.
                before = "\n" if parts and not parts[-1]["text"].endswith("\n") else ""
                after = "" if part is given[-1] or part["text"].endswith("\n") else "\n"
                parts.append({"type": "text", "text": before + part["text"] + after})
            else:
                raise source.build_error(
                    f"is of type {source.part_type!r}, and this model takes no {source.kind} "
                    "input. Remove it, or send its content as text"
                )
        return parts

    # The preprocessor would put tool results in order too, which must not reorder placeholders.
    messages = [
        message
        | {"content": convert_parts(message["content"], message["role"] in _ROLES_WITH_MEDIA)}
        if isinstance(message["content"], list)
        else message
        for message in order_results(chat.messages)
    ]
    return replace(chat, messages=messages), sources
