"""Gives an engine's preprocessor the same care for conversations that dyn's own takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Prompt
from dyn_cli.processing.chat.control_tokens import ControlTokenEscaper, find_control_tokens
from dyn_cli.processing.chat.history import HistoryReshaper
from dyn_cli.processing.chat.normalize import Message


def build_chat_encoder(
    card: ModelCard, tokenizer: Any, encode_as_given: Callable[[Chat], Prompt]
) -> Callable[[Chat], Prompt]:
    """Wrap `encode_as_given`, so that it takes any history and escapes control tokens."""

    def read_text(prompt: Prompt) -> str:
        return str(tokenizer.decode(prompt.token_ids, skip_special_tokens=False))

    # Given a part of another type than text, the engine's code would try to load its file.
    def encode_as_text(chat: Chat) -> Prompt:
        return encode_as_given(replace(chat, messages=list(map(_write_as_text, chat.messages))))

    reshaper = HistoryReshaper(encode_as_text if card.media else encode_as_given, read_text)
    return partial(build_escaper(card, tokenizer).encode, encode_chat=reshaper.render)


def _write_as_text(message: Message) -> Message:
    """Join the parts of a message that has media into one text, which has their placeholders."""
    parts = message["content"]
    if isinstance(parts, str) or all(part["type"] == "text" for part in parts):
        return message
    return message | {"content": "".join(part["text"] for part in parts)}


def build_escaper(card: ModelCard, tokenizer: Any) -> ControlTokenEscaper:
    """Return the escaper for a tokenizer that has transformers' interface."""
    # Mistral's own tokenizer lists no added tokens, and never reads control tokens from text.
    added = getattr(tokenizer, "added_tokens_decoder", None)
    tokens = added.values() if isinstance(added, dict) else ()
    return ControlTokenEscaper(
        find_control_tokens(card, {token.content: token.special for token in tokens}),
        lambda text: list(tokenizer.encode(text, add_special_tokens=False)),
    )
