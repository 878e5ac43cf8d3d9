"""The public Python API, for writing a preprocessor, a postprocessor or a backend.

The names here keep working from release to release. Records may gain optional fields, so build them
with keyword arguments. Every other module of `dyn_cli` is private.
"""

from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch, Needless, Probe, Refused
from dyn_cli.core.blocks import CacheEvent
from dyn_cli.core.engine import Engine, EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import ConfigError, EngineError, InvalidRequest
from dyn_cli.core.features import Features
from dyn_cli.core.grammar import Grammar
from dyn_cli.core.media import MediaExpansion, MediaItem, MediaSpan
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.model_tasks import PoolingParams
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
from dyn_cli.core.request import (
    ChatContext,
    Decoding,
    Delta,
    EngineOutput,
    FinishReason,
    Logprob,
    Request,
    Sampling,
    Speculation,
    ToolCallDelta,
)
from dyn_cli.kvcache.events.translation import HashTranslator
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.processing.preprocessor import default_preprocessor

__all__ = [
    "API_VERSION",
    "Answer",
    "Backend",
    "CacheEvent",
    "Chat",
    "ChatContext",
    "ConfigError",
    "Decoding",
    "Delta",
    "Engine",
    "EngineError",
    "EngineInfo",
    "EngineLaunch",
    "EngineOutput",
    "Features",
    "FinishReason",
    "Grammar",
    "HashTranslator",
    "InvalidRequest",
    "Logprob",
    "MediaExpansion",
    "MediaItem",
    "MediaSpan",
    "ModelCard",
    "Needless",
    "PoolingParams",
    "Postprocessor",
    "PostprocessorFactory",
    "Preprocessor",
    "PreprocessorFactory",
    "Probe",
    "Prompt",
    "PublishEvents",
    "RankLoad",
    "Refused",
    "Request",
    "Sampling",
    "Speculation",
    "Text",
    "ToolCallDelta",
    "default_postprocessor",
    "default_preprocessor",
]
