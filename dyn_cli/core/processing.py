"""The seams around the engine: a preprocessor before it, a postprocessor after it."""

from typing import Any, Protocol

from msgspec import Struct

from dyn_cli.core.request import Delta, FinishReason, Request


class Chat(Struct, frozen=True, kw_only=True, tag=True):
    """A conversation, with messages in OpenAI's shape."""

    messages: list[dict[str, Any]]
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    template_kwargs: dict[str, Any] = {}


class Text(Struct, frozen=True, tag=True):
    """A prompt that goes through no template."""

    text: str
    add_special_tokens: bool = True


class Prompt(Struct, frozen=True):
    """What the engine is to continue, and what that asks of the request."""

    token_ids: list[int]


class Preprocessor(Protocol):
    """One per model, on the frontend side. It raises `InvalidRequest` for input it refuses."""

    def encode(self, source: Chat | Text) -> Prompt: ...

    def decode(self, token_ids: list[int]) -> str: ...


class Answer(Protocol):
    """Turns one sequence's tokens into deltas. The result must not depend on their chunking."""

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        """A delta with `finish` set is the last, and the worker then stops the engine."""


class Postprocessor(Protocol):
    """One per worker."""

    def begin(self, request: Request) -> Answer: ...
