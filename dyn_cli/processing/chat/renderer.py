"""A model's chat templates, each with the shape of messages that it takes."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat
from dyn_cli.processing.chat.capabilities import Render, Tools, learn_shape
from dyn_cli.processing.chat.normalize import (
    Message,
    TemplateCapabilities,
    apply_content_format,
    extract_text,
    normalize,
    normalize_tools,
)

Run = Callable[[Mapping[str, Any]], str]
"""Runs one template on its variables. Raises `InvalidRequest`."""

_CACHED_REQUEST_TEMPLATES = 16


@dataclass(frozen=True, slots=True)
class ShapedTemplate:
    source: str
    run: Run
    render: Render
    shape: TemplateCapabilities


class ChatRenderer:
    def __init__(self, card: ModelCard, compile_template: Callable[[str], Run]) -> None:
        self._card = card

        self._compile_template = compile_template
        self._load_request_template = lru_cache(_CACHED_REQUEST_TEMPLATES)(self._load)
        default, for_tools = map(card.chat_templates.get, ("default", "tool_use"))
        self.default = None if default is None else self._load(default)
        self.for_tools = self.default if for_tools is None else self._load(for_tools)

    def render(self, chat: Chat) -> str:
        template = self.for_tools if chat.tools else self.default
        if chat.template is not None:
            try:
                template = self._load_request_template(chat.template)
            except ConfigError as error:
                raise InvalidRequest(
                    f"chat_template is invalid: {error}", "chat_template"
                ) from error
        if template is None:
            raise InvalidRequest(
                f"{self._card.name} has no chat template. Use /v1/completions, or start dyn with "
                "--chat-template.",
                "messages",
            )
        run = partial(self._run, template.run, chat.template_kwargs)
        messages = normalize(chat.messages, template.shape)
        tools = normalize_tools(chat.tools, template.shape)
        if chat.continue_final_message:
            return _left_open(messages, lambda marked: run(marked, tools, False))
        return run(messages, tools, chat.add_generation_prompt)

    def _load(self, source: str) -> ShapedTemplate:
        run = self._compile_template(source)
        render = partial(self._run, run, {})
        return ShapedTemplate(source, run, render, learn_shape(render, source))

    def _run(
        self,
        run: Run,
        kwargs: Mapping[str, Any],
        messages: list[Message],
        tools: Tools | None,
        add_generation_prompt: bool,
    ) -> str:
        return run(
            {
                "documents": None,
                **self._card.special_tokens,
                **self._card.template_kwargs,
                **kwargs,
                "messages": apply_content_format(messages, self._card.content_format),
                "tools": tools,
                "add_generation_prompt": add_generation_prompt,
            }
        )


def _left_open(messages: list[Message], render: Callable[[list[Message]], str]) -> str:
    """The prompt up to the end of the last message's text, found by a mark put there."""
    mark, last = f"END{secrets.token_hex(8)}", messages[-1]
    text = render([*messages[:-1], last | {"content": f"{extract_text(last['content'])}{mark} "}])
    before, found, after = text.rpartition(mark)
    if not found:
        raise InvalidRequest(
            "The model's chat template leaves out the final message, so it cannot be continued.",
            "continue_final_message",
        )
    # A template that trims the space after the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()
