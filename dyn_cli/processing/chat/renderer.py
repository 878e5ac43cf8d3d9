"""Renders a chat request with the right one of a model's chat templates."""

import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat
from dyn_cli.processing.chat.capabilities import (
    PROBE_QUESTION,
    RenderMessages,
    TemplateProber,
    Tools,
    make_message,
    probe_capabilities,
    render_conversation,
)
from dyn_cli.processing.chat.history import HistoryReshaper
from dyn_cli.processing.chat.normalize import (
    Message,
    TemplateCapabilities,
    apply_content_format,
    extract_text,
)

CompiledTemplate = Callable[[Mapping[str, Any]], str]
"""Renders one template with the given variables, or raises `InvalidRequest`."""

_MAX_CACHED_REQUEST_TEMPLATES = 16
_MARKUP_COVER = f"COVER{secrets.token_hex(8)}"


@dataclass(frozen=True, slots=True)
class ChatTemplate:
    """A compiled chat template, with what probing it has shown."""

    source: str
    compiled: CompiledTemplate
    render_messages: RenderMessages
    """Renders normalized messages with the server's default template variables."""
    capabilities: TemplateCapabilities


class ChatRenderer:
    """Turns a `Chat` into the text of a prompt."""

    def __init__(
        self, card: ModelCard, compile_template: Callable[[str], CompiledTemplate]
    ) -> None:
        """`compile_template` is dyn's Jinja compiler, or one that calls transformers."""
        self._card = card
        self._compile_template = compile_template
        self._load_request_template = lru_cache(_MAX_CACHED_REQUEST_TEMPLATES)(self._load)
        default, tool_use = map(card.chat_templates.get, ("default", "tool_use"))
        self.default_template = None if default is None else self._load(default)
        self.tool_template = self.default_template if tool_use is None else self._load(tool_use)
        """The template for requests with tools. Only a few models have a separate one."""

    def render(self, chat: Chat) -> str:
        """Return the prompt's text, after reshaping any history that the template cannot take."""
        reshaper = HistoryReshaper(partial(self._render_as_given, self._choose_template(chat)), str)
        try:
            return reshaper.render(chat)
        except InvalidRequest:
            # A template may reject the model's own markup in a reply that was never parsed.
            messages = list(map(_hide_markup, chat.messages))
            if messages == chat.messages:
                raise
        return reshaper.render(replace(chat, messages=messages)).replace(_MARKUP_COVER, "")

    def bind_variables(
        self, template: ChatTemplate, variables: Mapping[str, Any]
    ) -> RenderMessages:
        """Return a function that renders with `variables` on top of the server's defaults."""
        return partial(self._render_messages, template.compiled, variables)

    def _render_as_given(self, template: ChatTemplate, chat: Chat) -> str:
        render_messages = self.bind_variables(template, chat.template_kwargs)
        render = partial(render_conversation, render_messages, template.capabilities)
        if chat.continue_final_message:
            return _render_for_continuation(
                chat.messages, lambda marked: render(marked, chat.tools, False)
            )
        return render(chat.messages, chat.tools, chat.add_generation_prompt)

    def _choose_template(self, chat: Chat) -> ChatTemplate:
        if chat.template is not None:
            try:
                return self._load_request_template(chat.template)
            except ConfigError as error:
                raise InvalidRequest(
                    f"chat_template is invalid: {error}", "chat_template"
                ) from error
        template = self.tool_template if chat.tools else self.default_template
        if template is None:
            raise InvalidRequest(
                f"{self._card.name} has no chat template. Use /v1/completions, or start dyn with "
                "--chat-template.",
                "messages",
            )
        return template

    def _load(self, source: str) -> ChatTemplate:
        compiled = self._compile_template(source)
        template = self._probe(source, compiled)
        if not _renders_question(template):
            with_variables = self._probe(source, partial(_add_older_variables, compiled))
            if _renders_question(with_variables):
                return with_variables
        return template

    def _probe(self, source: str, compiled: CompiledTemplate) -> ChatTemplate:
        render = partial(self._render_messages, compiled, {})
        return ChatTemplate(source, compiled, render, probe_capabilities(render, source))

    def _render_messages(
        self,
        compiled: CompiledTemplate,
        request_kwargs: Mapping[str, Any],
        messages: list[Message],
        tools: Tools | None,
        add_generation_prompt: bool,
    ) -> str:
        return compiled(
            {
                "documents": None,
                **self._card.special_tokens,
                **self._card.template_kwargs,
                **request_kwargs,
                "messages": apply_content_format(messages, self._card.content_format),
                "tools": tools,
                "add_generation_prompt": add_generation_prompt,
            }
        )


def _hide_markup(message: Message) -> Message:
    """Put `_MARKUP_COVER` inside each tag of an assistant's text, so that no template finds it."""
    if message["role"] != "assistant":
        return message
    texts = {key: extract_text(message.get(key, "")) for key in ("content", "reasoning_content")}
    return message | {
        key: text.replace("<", f"<{_MARKUP_COVER}") for key, text in texts.items() if "<" in text
    }


def _renders_question(template: ChatTemplate) -> bool:
    prober = TemplateProber(template.render_messages, template.capabilities)
    return PROBE_QUESTION in prober.render([make_message("user", PROBE_QUESTION)])


def _add_older_variables(compiled: CompiledTemplate, variables: Mapping[str, Any]) -> str:
    """Render a template from before transformers had `tools` and `strftime_now`.

    The date has no time of day, which would make every request miss the prefix cache.
    """
    functions = [tool["function"] for tool in variables["tools"] or ()]
    older = {
        "functions": json.dumps(functions, ensure_ascii=False, indent=4),
        "datetime": date.today().strftime("%b %d %Y"),
    }
    return compiled({**older, **variables})


def _render_for_continuation(
    messages: list[Message], render: Callable[[list[Message]], str]
) -> str:
    """Render the prompt only up to the end of the final message's text.

    A random sentinel marks that end. Searching for the text itself could match the template's own.
    """
    sentinel, final = f"END{secrets.token_hex(8)}", messages[-1]
    marked = final | {"content": f"{extract_text(final['content'])}{sentinel} "}
    before, found, after = render([*messages[:-1], marked]).rpartition(sentinel)
    if not found:
        raise InvalidRequest(
            "The model's chat template leaves out the final message, so it cannot be continued.",
            "continue_final_message",
        )
    # A template that trims the space after the sentinel would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()
