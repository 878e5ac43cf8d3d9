"""What a frontend and a preprocessor helper say, one question and one reply at a time."""

from msgspec import Struct

from dyn_cli.core.errors import Failure
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Prompt, Stage


class HelperJob(Struct, frozen=True, kw_only=True):
    backend: str
    card: ModelCard
    stage: Stage
    must_chat: bool = False
    """dyn could not run the model's template, so the launch depends on this code being able to."""


class Decode(Struct, frozen=True, tag=True):
    token_ids: list[int]


class HelperReply(Struct, frozen=True, tag=True, kw_only=True, omit_defaults=True):
    prompt: Prompt | None = None
    text: str = ""
    failure: Failure | None = None
