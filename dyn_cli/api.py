"""The public Python surface: what it takes to write a preprocessor or a postprocessor.

These names keep working from release to release. Records may gain optional fields, so build them
with keywords. Every other module of `dyn_cli` is private.
"""

from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.processing import (
    Answer,
    Chat,
    Postprocessor,
    PostprocessorFactory,
    Preprocessor,
    PreprocessorFactory,
    Prompt,
    Text,
)
from dyn_cli.core.request import Delta, FinishReason, Request, ToolCallDelta
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.processing.preprocessor import default_preprocessor

API_VERSION = 1

__all__ = [
    "API_VERSION",
    "Answer",
    "Chat",
    "ConfigError",
    "Delta",
    "FinishReason",
    "InvalidRequest",
    "ModelCard",
    "Postprocessor",
    "PostprocessorFactory",
    "Preprocessor",
    "PreprocessorFactory",
    "Prompt",
    "Request",
    "Text",
    "ToolCallDelta",
    "default_postprocessor",
    "default_preprocessor",
]
