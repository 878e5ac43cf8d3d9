"""The messages between a frontend and a preprocessor helper, one request at a time."""

from msgspec import Struct, field

from dyn_cli.core.errors import ErrorInfo
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import ProcessorChoice, Prompt


class HelperJob(Struct, frozen=True, kw_only=True):
    """The first message to a helper process, which says what preprocessor to load."""

    backend: str
    card: ModelCard
    preprocessor: ProcessorChoice = field(name="stage")
    must_chat: bool = False
    """Whether the helper must prove at its start that it can render a chat, as dyn's own cannot."""


class DecodeRequest(Struct, frozen=True, tag="Decode"):
    """A request for the text of some tokens."""

    token_ids: list[int]


class HelperReply(Struct, frozen=True, tag=True, kw_only=True, omit_defaults=True):
    """The helper's reply: a prompt, a decoded text or an error."""

    prompt: Prompt | None = None
    text: str = ""
    failure: ErrorInfo | None = None
    task_id: int = 0
    """The task that this answers, for a helper that works on several at once."""
