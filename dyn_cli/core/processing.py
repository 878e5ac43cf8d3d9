"""The interfaces around the engine: a preprocessor before it, and a postprocessor after it."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Delta, FinishReason, Request, TokenId


class Chat(Struct, frozen=True, kw_only=True, tag=True):
    """A conversation in OpenAI's message format, which the frontend has already validated.

    Every message has `content`, which is a string or a list of text parts. Earlier reasoning is
    under `reasoning_content`, and the `arguments` of earlier tool calls are strings. A part
    that stands for media has the type `image`, `audio` or `video`, and its placeholder as `text`.
    """

    messages: list[dict[str, Any]]
    """The messages, oldest first."""
    tools: list[dict[str, Any]] = []
    """The tool definitions, in OpenAI's format."""
    add_generation_prompt: bool = True
    """Whether the prompt ends with the opening of a new assistant message."""
    continue_final_message: bool = False
    """Whether the last message stays open for the model to continue."""
    add_special_tokens: bool = False
    """Whether the tokenizer adds its special tokens to those that the template writes."""
    template_kwargs: dict[str, Any] = {}
    """The variables for the chat template."""
    template: str | None = None
    """The request's own chat template. Only dyn's built-in preprocessor ever receives one."""
    deferred_tools: list[dict[str, Any]] = []
    """Further tools whose calls are parsed, but which the chat template must not list. The text of
    a message defines those that the conversation has loaded.
    """


class Text(Struct, frozen=True, tag=True):
    """A plain text prompt, to which no chat template is applied."""

    text: str
    """The prompt."""
    add_special_tokens: bool = True
    """Whether the tokenizer adds its special tokens, such as the beginning-of-sequence token."""


class Prompt(Struct, frozen=True):
    """A preprocessor's result: the tokens for the engine, and the changes that they need in the
    request.
    """

    token_ids: list[TokenId]
    """The tokens that the engine continues."""
    sampling: dict[str, Any] = {}
    """The values of `Sampling` fields that replace the client's."""
    stop: tuple[str, ...] = ()
    """The stop strings to use in addition to the client's."""
    eos_token_ids: tuple[TokenId, ...] = ()
    """The end-of-sequence tokens to use in addition to the model card's."""
    reasoning_open: bool | None = None
    """Whether the prompt ends inside a reasoning block. If None, the postprocessor finds that out.
    """


class Preprocessor(Protocol):
    """The step that turns a request into token ids. The frontend has one for each model."""

    def encode(self, source: Chat | Text) -> Prompt:
        """Return the tokens of a conversation or a text. Raise `InvalidRequest` to reject it."""

    def decode(self, token_ids: list[int]) -> str:
        """Return the text of these tokens."""


class Answer(Protocol):
    """The postprocessing state of one sequence, which turns its tokens into deltas.

    The combined result must be the same however the tokens are divided among calls of `push`.
    """

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        """Return the delta for the next tokens of the sequence.

        The delta's `token_ids` are the tokens that were used, and those count towards usage. A
        delta with `finish` set is the last, and the worker then aborts the request in the engine.
        """


class Postprocessor(Protocol):
    """The step that turns generated tokens into text, reasoning and tool calls.

    Each worker has one. It runs on the worker's event loop, so it must be fast.

    If the model has a reasoning format that dyn does not know, the postprocessor may also have a
    method `reasoning_markers()`, which returns the strings that open and close the reasoning.
    Structured output needs them.
    """

    def begin(self, request: Request) -> Answer:
        """Return the state that will process this request's tokens."""


PreprocessorFactory = Callable[[ModelCard], Preprocessor]
"""A function that builds the preprocessor for a model."""
PostprocessorFactory = Callable[[ModelCard], Postprocessor]
"""A function that builds the postprocessor for a model."""


class ProcessorChoice(Struct, frozen=True, omit_defaults=True):
    """The launcher's decision on whose code does pre- or postprocessing, with its reason."""

    code: Literal["dyn", "engine", "user"]
    reason: str
    factory: str | None = None
    """The user's `MODULE:FACTORY`, if `code` is `user`."""
