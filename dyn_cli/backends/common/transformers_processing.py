"""transformers' own templating and decoding: for backends that bring none."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Postprocessor, Preprocessor, Prompt, Text


def preprocessor(card: ModelCard) -> Preprocessor:
    return _Preprocessor(card)


def postprocessor(card: ModelCard) -> Postprocessor:
    """transformers decodes. It has no streaming parsers, so those are dyn's."""
    from dyn_cli.processing.postprocessor import ParsingPostprocessor

    tokenizer = load_auto_tokenizer(card)
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    return ParsingPostprocessor(card, decode, get_special_tokens(tokenizer))


def get_special_tokens(tokenizer: Any) -> dict[int, str]:
    named = {n: tokenizer.convert_ids_to_tokens(n) for n in tokenizer.all_special_ids}
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return named | {n: token.content for n, token in added.items() if token.special}


def load_auto_tokenizer(card: ModelCard) -> Any:
    if card.tokenizer_mode not in ("auto", "hf"):
        raise ConfigError(
            f"This backend has no --tokenizer-mode {card.tokenizer_mode}. Leave it out."
        )
    return _load(card.tokenizer_dir, card.trust_remote_code)


@cache
def _load(folder: str, trust_remote_code: bool) -> Any:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
        # With no vocabulary file, transformers builds an empty tokenizer and says nothing.
        if not tokenizer.encode("Hello", add_special_tokens=False):
            raise ValueError("it has no vocabulary")
    except Exception as error:  # it passes on whatever its many loaders raise
        cause = " ".join(str(error).split()).rstrip(".")
        raise ConfigError(
            f"transformers cannot load the tokenizer in {folder}: {cause}. Pass --tokenizer with "
            "one that it can, or --trust-remote-code if it has code of its own."
        ) from error
    return tokenizer


class _Preprocessor:
    """transformers takes messages as they come, so dyn still fits them to the template."""

    def __init__(self, card: ModelCard) -> None:
        from dyn_cli.processing.chat.renderer import ChatRenderer

        self._tokenizer = load_auto_tokenizer(card)
        self._renderer = ChatRenderer(card, lambda source: partial(self._apply, source))
        self._has_template = bool(card.chat_templates)
        self._template_kwargs = card.template_kwargs

    def encode(self, source: Chat | Text) -> Prompt:
        text = source.text if isinstance(source, Text) else self._render(source)
        token_ids = self._tokenizer.encode(text, add_special_tokens=source.add_special_tokens)
        eos = self._tokenizer.eos_token_id
        return Prompt(token_ids, eos_token_ids=() if eos is None else (eos,))

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def _render(self, chat: Chat) -> str:
        if self._has_template:
            return self._renderer.render(chat)
        # A tokenizer's own code may know how to chat without one.
        variables = {
            "messages": chat.messages,
            "tools": chat.tools or None,
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
        }
        try:
            return self._apply(None, self._template_kwargs | chat.template_kwargs | variables)
        except InvalidRequest as error:
            raise InvalidRequest(
                "The model has no chat template: use /v1/completions, or start dyn with "
                f"--chat-template. {error}",
                "messages",
            ) from error

    def _apply(self, source: str | None, variables: Mapping[str, Any]) -> str:
        rest = {name: value for name, value in variables.items() if name != "messages"}
        try:
            text = self._tokenizer.apply_chat_template(
                variables["messages"], **rest | {"chat_template": source, "tokenize": False}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequest(
                f"transformers cannot render this chat: {error}", "messages"
            ) from error
        return str(text)
