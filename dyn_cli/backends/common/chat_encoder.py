"""Gives an engine's preprocessor the same care for conversations that dyn's own takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Prompt
from dyn_cli.processing.chat.control_tokens import ControlTokenEscaper, find_control_tokens
from dyn_cli.processing.chat.history import HistoryReshaper


def build_chat_encoder(
    card: ModelCard, tokenizer: Any, encode_as_given: Callable[[Chat], Prompt]
) -> Callable[[Chat], Prompt]:
    """Wrap `encode_as_given`, so that it takes any history and escapes control tokens."""

    def read_text(prompt: Prompt) -> str:
        return str(tokenizer.decode(prompt.token_ids, skip_special_tokens=False))

    reshaper = HistoryReshaper(encode_as_given, read_text)
    return partial(build_escaper(card, tokenizer).encode, encode_chat=reshaper.render)


def build_escaper(card: ModelCard, tokenizer: Any) -> ControlTokenEscaper:
    """Return the escaper for a tokenizer that has transformers' interface."""
    # Mistral's own tokenizer lists no added tokens, and never reads control tokens from text.
    added = getattr(tokenizer, "added_tokens_decoder", None)
    tokens = added.values() if isinstance(added, dict) else ()
    return ControlTokenEscaper(
        find_control_tokens(card, {token.content: token.special for token in tokens}),
        lambda text: list(tokenizer.encode(text, add_special_tokens=False)),
    )
