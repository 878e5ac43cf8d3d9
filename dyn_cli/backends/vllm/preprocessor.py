"""The engine preprocessor for vLLM, which turns chats and text into token ids."""

import asyncio
import inspect
from functools import partial
from typing import Any

from vllm.config import DeviceConfig, VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMClientError
from vllm.renderers import TokenizeParams, renderer_from_config
from vllm.renderers.online_renderer import OnlineRenderer

from dyn_cli.backends.common.chat_encoder import build_chat_encoder
from dyn_cli.backends.vllm.model_config import build_model_config, describe_error
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Prompt, Text


class VllmPreprocessor:
    """Renders and tokenizes prompts with the renderer that `vllm serve` uses."""

    def __init__(self, card: ModelCard) -> None:
        model_config = build_model_config(card)
        try:
            config = VllmConfig(model_config=model_config, device_config=DeviceConfig(device="cpu"))
            renderer = renderer_from_config(config)
        except (ValueError, OSError) as error:
            raise ConfigError(f"vLLM cannot load the tokenizer: {describe_error(error)}") from error
        self._tokenizer = renderer.get_tokenizer()
        self._loop = asyncio.new_event_loop()
        self._renderer = _build_online_renderer(model_config, renderer, card)
        eos = self._tokenizer.eos_token_id
        self._eos_token_ids = () if eos is None else (eos,)
        self._encode_chat = build_chat_encoder(card, self._tokenizer, self._encode_chat_as_given)

    def encode(self, source: Chat | Text) -> Prompt:
        if isinstance(source, Text):
            ids = self._tokenizer.encode(source.text, add_special_tokens=source.add_special_tokens)
            return Prompt(ids, eos_token_ids=self._eos_token_ids)
        return self._encode_chat(source)

    def _encode_chat_as_given(self, chat: Chat) -> Prompt:
        try:
            request = _build_chat_request(chat)
            # The frontend checks the length, because it knows the running engine's context length.
            unlimited = TokenizeParams(None, add_special_tokens=chat.add_special_tokens)
            rendering = self._renderer.render_chat(request, tok_params=unlimited)
            result = self._loop.run_until_complete(rendering)
        except (ValueError, TypeError, VLLMClientError) as error:
            raise InvalidRequest(
                f"vLLM rejects this chat: {describe_error(error)}", "messages"
            ) from error
        if not isinstance(result, tuple):
            raise InvalidRequest(f"vLLM rejects this chat: {result.error.message}", "messages")
        _, (engine_input,) = result
        return Prompt(
            engine_input["prompt_token_ids"],
            eos_token_ids=(*self._eos_token_ids, *(request.stop_token_ids or ())),
        )

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))


def _build_online_renderer(model_config: Any, renderer: Any, card: ModelCard) -> Any:
    template = {
        "chat_template": card.chat_templates["default"] if card.has_custom_template else None,
        "chat_template_content_format": card.content_format,
        "default_chat_template_kwargs": card.template_kwargs,
    }
    build = partial(
        OnlineRenderer, model_config, renderer, request_logger=None, enable_auto_tools=True
    )
    if "chat_template" in inspect.signature(OnlineRenderer).parameters:  # before vLLM 0.36
        return build(**template)
    from vllm.renderers.types import ChatTemplateConfig

    renderer.set_chat_template_config(ChatTemplateConfig(**template))
    return build()


def _build_chat_request(chat: Chat) -> Any:
    return ChatCompletionRequest(
        # vLLM reads an earlier turn's reasoning from `reasoning`.
        messages=[
            message | {"reasoning": message["reasoning_content"]}
            if "reasoning_content" in message
            else message
            for message in chat.messages
        ],
        tools=chat.tools or None,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        add_special_tokens=chat.add_special_tokens,
        chat_template_kwargs=chat.template_kwargs or None,
        reasoning_effort=chat.template_kwargs.get("reasoning_effort"),
    )
