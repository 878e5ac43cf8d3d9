"""The seams around the engine: a preprocessor before it, a postprocessor after it."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Delta, FinishReason, Request, TokenId


class Chat(Struct, frozen=True, kw_only=True, tag=True):
    """A conversation in OpenAI's shape, already checked.

    Every message has `content`, a string or a list of text parts. Earlier reasoning is under
    `reasoning_content`, and the `arguments` of earlier calls are strings.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    template_kwargs: dict[str, Any] = {}
    template: str | None = None
    """The request's own chat template. Only dyn's built-in preprocessor is ever given one."""


class Text(Struct, frozen=True, tag=True):
    """A prompt that goes through no template."""

    text: str
    add_special_tokens: bool = True


class Prompt(Struct, frozen=True):
    """What the engine is to continue, and what that asks of the request."""

    token_ids: list[TokenId]
    sampling: dict[str, Any] = {}
    """Fields of `Sampling` that replace the client's."""
    stop: tuple[str, ...] = ()
    """In addition to the client's."""
    eos_token_ids: tuple[TokenId, ...] = ()
    """In addition to the model card's."""
    reasoning_open: bool | None = None
    """Whether the prompt ends inside a thinking block. None lets the postprocessor look."""


class Preprocessor(Protocol):
    """One per model, on the frontend side. It raises `InvalidRequest` for input it refuses."""

    def encode(self, source: Chat | Text) -> Prompt: ...

    def decode(self, token_ids: list[int]) -> str: ...


class Answer(Protocol):
    """Turns one sequence's tokens into deltas. The result must not depend on their chunking."""

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        """The delta's ids are those that it used, which usage counts.

        A delta with `finish` set is the last, and the worker then stops the engine.
        """


class Postprocessor(Protocol):
    """One per worker. It runs on the link's event loop, so it must be quick.

    For a reasoning format that dyn lacks, it may also have `reasoning_markers()`, which gives the
    two strings around the thinking. Structured output needs them.
    """

    def begin(self, request: Request) -> Answer: ...


PreprocessorFactory = Callable[[ModelCard], Preprocessor]
PostprocessorFactory = Callable[[ModelCard], Postprocessor]


class ProcessorChoice(Struct, frozen=True, omit_defaults=True):
    """Whose code does pre- or postprocessing, and why."""

    code: Literal["dyn", "engine", "user"]
    reason: str
    factory: str | None = None
    """A user's `MODULE:FACTORY`."""
