"""vLLM's own renderer."""

import asyncio
import inspect
from functools import partial
from typing import Any

from vllm.config import DeviceConfig, VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMClientError
from vllm.renderers import TokenizeParams, renderer_from_config
from vllm.renderers.online_renderer import OnlineRenderer

from dyn_cli.backends.vllm.model_config import model_config, reason
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Prompt, Text


class VllmPreprocessor:
    def __init__(self, card: ModelCard) -> None:
        model = model_config(card)
        try:
            config = VllmConfig(model_config=model, device_config=DeviceConfig(device="cpu"))
            renderer = renderer_from_config(config)
        except (ValueError, OSError) as error:
            raise ConfigError(f"vLLM cannot load the tokenizer: {reason(error)}") from error
        self._tokenizer = renderer.get_tokenizer()
        self._loop = asyncio.new_event_loop()
        self._renderer = _online_renderer(model, renderer, card)

    def encode(self, source: Chat | Text) -> Prompt:
        eos = self._tokenizer.eos_token_id
        eos_token_ids = () if eos is None else (eos,)
        if isinstance(source, Text):
            ids = self._tokenizer.encode(source.text, add_special_tokens=source.add_special_tokens)
            return Prompt(ids, eos_token_ids=eos_token_ids)
        try:
            request = _request(source)
            # The frontend checks the length, against the context that the engine really has.
            unlimited = TokenizeParams(None, add_special_tokens=source.add_special_tokens)
            rendering = self._renderer.render_chat(request, tok_params=unlimited)
            result = self._loop.run_until_complete(rendering)
        except (ValueError, TypeError, VLLMClientError) as error:
            raise InvalidRequest(f"vLLM refuses this chat: {reason(error)}", "messages") from error
        if not isinstance(result, tuple):
            raise InvalidRequest(f"vLLM refuses this chat: {result.error.message}", "messages")
        _, (engine_input,) = result
        return Prompt(
            engine_input["prompt_token_ids"],
            eos_token_ids=(*eos_token_ids, *(request.stop_token_ids or ())),
        )

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))


def _online_renderer(model: Any, renderer: Any, card: ModelCard) -> Any:
    template = {
        "chat_template": card.chat_templates["default"] if card.has_custom_template else None,
        "chat_template_content_format": card.content_format,
        "default_chat_template_kwargs": card.template_kwargs,
    }
    make = partial(OnlineRenderer, model, renderer, request_logger=None, enable_auto_tools=True)
    if "chat_template" in inspect.signature(OnlineRenderer).parameters:  # before vLLM 0.36
        return make(**template)
    from vllm.renderers.types import ChatTemplateConfig

    renderer.set_chat_template_config(ChatTemplateConfig(**template))
    return make()


def _request(chat: Chat) -> Any:
    return ChatCompletionRequest(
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
