"""What a frontend and a preprocessor helper say, one question and one reply at a time."""

from msgspec import Struct

from dyn_cli.core.errors import ErrorInfo
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import ProcessorChoice, Prompt


class HelperJob(Struct, frozen=True, kw_only=True):
    backend: str
    card: ModelCard
    stage: ProcessorChoice
    must_chat: bool = False
    """dyn could not run the model's template, so the launch depends on this code being able to."""


class DecodeRequest(Struct, frozen=True, tag="Decode"):
    token_ids: list[int]


class HelperReply(Struct, frozen=True, tag=True, kw_only=True, omit_defaults=True):
    prompt: Prompt | None = None
    text: str = ""
    failure: ErrorInfo | None = None
