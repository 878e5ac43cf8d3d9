"""SGLang's own chat handling. It has no public form, so this builds a server without schedulers."""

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

from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ContentFormat, ModelCard
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.processing.chat.normalize import apply_content_format


class SglangPreprocessor:
    def __init__(self, card: ModelCard) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="dyn-") as folder:
                self._chat = _chat_handler(card, Path(folder))
        except (ValueError, OSError, RuntimeError) as error:
            raise ConfigError(f"SGLang cannot preprocess for this model: {error}") from error
        self._tokenizer = self._chat.tokenizer_manager.tokenizer
        self._content_format = card.content_format
        eos = self._tokenizer.eos_token_id
        self._eos_token_ids = () if eos is None else (eos,)

    def encode(self, source: Chat | Text) -> Prompt:
        if isinstance(source, Text):
            ids = self._tokenizer.encode(source.text, add_special_tokens=source.add_special_tokens)
            return Prompt(ids, eos_token_ids=self._eos_token_ids)
        _check_honoured(source)
        try:
            rendered, _ = self._chat._convert_to_internal_request(
                _request(source, self._content_format)
            )
        except (ValueError, TypeError) as error:
            raise InvalidRequest(f"SGLang refuses this chat: {error}", "messages") from error
        # Its built-in templates give text, and may end turns with strings.
        ids = rendered.input_ids or self._tokenizer.encode(rendered.text)
        stop = rendered.sampling_params.get("stop") or ()
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        return Prompt(list(ids), stop=stops, eos_token_ids=self._eos_token_ids)

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))


def _chat_handler(card: ModelCard, folder: Path) -> Any:
    template = None
    if card.has_custom_template:
        (template := folder / "chat.jinja").write_text(card.chat_templates["default"], "utf-8")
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
    with patch.object(tempfile, "tempdir", str(folder)):  # for its sockets, which stay unused
        ports = PortArgs.init_new(args)
    manager, templates = TokenizerManager(args, ports), TemplateManager()
    templates.initialize_templates(manager, card.model_dir, template and str(template))
    if card.content_format != "auto":  # SGLang detects the format, and has no flag for it
        templates._jinja_template_content_format = card.content_format
    return OpenAIServingChat(manager, templates)


def _check_honoured(chat: Chat) -> None:
    for name, asked in (
        ("add_generation_prompt", not (chat.add_generation_prompt or chat.continue_final_message)),
        ("add_special_tokens", chat.add_special_tokens),
    ):
        if asked:
            raise InvalidRequest(f"SGLang's preprocessor cannot honour {name}. Leave it out.", name)


def _request(chat: Chat, content_format: ContentFormat) -> Any:
    return ChatCompletionRequest(
        messages=apply_content_format(chat.messages, content_format),
        tools=chat.tools or None,
        continue_final_message=chat.continue_final_message,
        chat_template_kwargs=chat.template_kwargs or None,
    )
