"""A preprocessor and a postprocessor built on transformers' tokenizer.

They serve as the engine's own processors for any backend that declares none. This module imports
transformers only when it loads a tokenizer, because that import takes seconds.
"""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Postprocessor, Preprocessor, Prompt, Text


def create_preprocessor(card: ModelCard) -> Preprocessor:
    return TransformersPreprocessor(card)


def create_postprocessor(card: ModelCard) -> Postprocessor:
    """Create a postprocessor that decodes with transformers, and parses with dyn's own parsers."""
    from dyn_cli.processing.postprocessor import ParsingPostprocessor

    tokenizer = load_auto_tokenizer(card)
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    return ParsingPostprocessor(card, decode, get_special_tokens(tokenizer))


def get_special_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the text of each special token of a transformers tokenizer, by token id."""
    named = {id_: tokenizer.convert_ids_to_tokens(id_) for id_ in tokenizer.all_special_ids}
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return named | {id_: token.content for id_, token in added.items() if token.special}


def load_auto_tokenizer(card: ModelCard) -> Any:
    """Load the model's tokenizer with `AutoTokenizer`, once per process."""
    if card.tokenizer_mode not in ("auto", "hf"):
        raise ConfigError(
            f"This backend has no --tokenizer-mode {card.tokenizer_mode}. Leave the flag out."
        )
    return _load_cached_tokenizer(card.tokenizer_dir, card.trust_remote_code)


@cache
def _load_cached_tokenizer(directory: str, trust_remote_code: bool) -> Any:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            directory, trust_remote_code=trust_remote_code
        )
        # With no vocabulary file, transformers silently builds an empty tokenizer.
        if not tokenizer.encode("Hello", add_special_tokens=False):
            raise ValueError("it has no vocabulary")
    except Exception as error:  # transformers' many loaders raise many types
        cause = " ".join(str(error).split()).rstrip(".")
        raise ConfigError(
            f"transformers cannot load the tokenizer in {directory}: {cause}. Pass another with "
            "--tokenizer, or pass --trust-remote-code if this one has custom code."
        ) from error
    return tokenizer


class TransformersPreprocessor:
    """A `Preprocessor` that renders and tokenizes with transformers.

    transformers passes messages to the chat template unchanged, so dyn's `ChatRenderer` still
    normalizes them for the template first.
    """

    def __init__(self, card: ModelCard) -> None:
        from dyn_cli.backends.common.chat_encoder import build_escaper
        from dyn_cli.processing.chat.renderer import ChatRenderer

        self._tokenizer = load_auto_tokenizer(card)
        self._escaper = build_escaper(card, self._tokenizer)
        self._renderer = ChatRenderer(card, lambda source: partial(self._apply_template, source))
        self._has_template = bool(card.chat_templates)
        self._template_kwargs = card.template_kwargs

    def encode(self, source: Chat | Text) -> Prompt:
        if isinstance(source, Chat):
            return self._escaper.encode(source, self._render_and_encode)
        return self._render_and_encode(source)

    def _render_and_encode(self, source: Chat | Text) -> Prompt:
        text = source.text if isinstance(source, Text) else self._render(source)
        token_ids = self._tokenizer.encode(text, add_special_tokens=source.add_special_tokens)
        eos = self._tokenizer.eos_token_id
        return Prompt(token_ids, eos_token_ids=() if eos is None else (eos,))

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def _render(self, chat: Chat) -> str:
        if self._has_template:
            return self._renderer.render(chat)
        # A tokenizer with custom code may be able to render a chat without a template.
        variables = {
            "messages": chat.messages,
            "tools": chat.tools or None,
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
        }
        try:
            return self._apply_template(
                None, self._template_kwargs | chat.template_kwargs | variables
            )
        except InvalidRequest as error:
            raise InvalidRequest(
                "The model has no chat template: use /v1/completions, or start dyn with "
                f"--chat-template. {error}",
                "messages",
            ) from error

    def _apply_template(self, source: str | None, variables: Mapping[str, Any]) -> str:
        kwargs = {name: value for name, value in variables.items() if name != "messages"}
        try:
            text = self._tokenizer.apply_chat_template(
                variables["messages"], **kwargs | {"chat_template": source, "tokenize": False}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequest(
                f"transformers cannot render this chat: {error}", "messages"
            ) from error
        return str(text)
