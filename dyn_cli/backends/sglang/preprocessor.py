"""The engine preprocessor for SGLang, which turns chats and text into token ids."""

import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from sglang.srt import runtime_context
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.server_args import PortArgs, ServerArgs

from dyn_cli.backends.common.chat_encoder import build_chat_encoder
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ContentFormat, ModelCard
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.processing.chat.normalize import apply_content_format


class SglangPreprocessor:
    """Renders and tokenizes prompts with the chat handler of SGLang's OpenAI server."""

    def __init__(self, card: ModelCard) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="dyn-") as scratch_dir:
                self._handler = _build_chat_handler(card, Path(scratch_dir))
        except (ValueError, OSError, RuntimeError) as error:
            raise ConfigError(f"SGLang cannot preprocess for this model: {error}") from error
        self._tokenizer = self._handler.tokenizer_manager.tokenizer
        self._content_format = card.content_format
        eos = self._tokenizer.eos_token_id
        self._eos_token_ids = () if eos is None else (eos,)
        self._encode_chat = build_chat_encoder(card, self._tokenizer, self._encode_chat_as_given)

    def encode(self, source: Chat | Text) -> Prompt:
        if isinstance(source, Text):
            ids = self._tokenizer.encode(source.text, add_special_tokens=source.add_special_tokens)
            return Prompt(ids, eos_token_ids=self._eos_token_ids)
        _reject_unsupported_fields(source)
        return self._encode_chat(source)

    def _encode_chat_as_given(self, chat: Chat) -> Prompt:
        try:
            rendered, _ = self._handler._convert_to_internal_request(
                _build_chat_request(chat, self._content_format)
            )
        except (ValueError, TypeError) as error:
            raise InvalidRequest(f"SGLang rejects this chat: {error}", "messages") from error
        # SGLang's built-in conversation templates return text, and may end a turn with a string.
        ids = rendered.input_ids or self._tokenizer.encode(rendered.text)
        stop = rendered.sampling_params.get("stop") or ()
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        return Prompt(list(ids), stop=stops, eos_token_ids=self._eos_token_ids)

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))


def _build_chat_handler(card: ModelCard, scratch_dir: Path) -> Any:
    """Return an `OpenAIServingChat` that has no scheduler behind it.

    SGLang has no public API for rendering a chat, so this builds the front half of its server.
    """
    template = None
    if card.has_custom_template:
        template = scratch_dir / "chat.jinja"
        template.write_text(card.chat_templates["default"], "utf-8")
    args = ServerArgs(
        model_path=card.model_dir,
        tokenizer_path=card.tokenizer_dir,
        tokenizer_mode=card.tokenizer_mode,
        trust_remote_code=card.trust_remote_code,
        default_chat_template_kwargs=card.template_kwargs or None,
        device="cpu",
        attention_backend="torch_native",
    )
    runtime_context.publish(args, role="tokenizer")
    with patch.object(tempfile, "tempdir", str(scratch_dir)):  # holds its unused sockets
        ports = PortArgs.init_new(args)
    manager, templates = TokenizerManager(args, ports), TemplateManager()
    templates.initialize_templates(manager, card.model_dir, template and str(template))
    if card.content_format != "auto":  # SGLang has no flag that overrides its detection
        templates._jinja_template_content_format = card.content_format
    return OpenAIServingChat(manager, templates)


def _reject_unsupported_fields(chat: Chat) -> None:
    if not (chat.add_generation_prompt or chat.continue_final_message):
        field = "add_generation_prompt"
    elif chat.add_special_tokens:
        field = "add_special_tokens"
    else:
        return
    raise InvalidRequest(f"SGLang's preprocessor does not support {field}. Remove it.", field)


def _build_chat_request(chat: Chat, content_format: ContentFormat) -> Any:
    return ChatCompletionRequest(
        messages=apply_content_format(chat.messages, content_format),
        tools=chat.tools or None,
        continue_final_message=chat.continue_final_message,
        chat_template_kwargs=chat.template_kwargs or None,
    )
