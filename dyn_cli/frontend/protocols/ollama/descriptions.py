"""Describes a served model as /api/tags, /api/ps and /api/show do."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.revision import list_weight_files
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.ollama.options import OPTION_NAMES
from dyn_cli.frontend.validation import Json
from dyn_cli.processing.model_files import read_json_object


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What a model's files say about it. A frontend on another host has no weights to measure."""

    family: str
    hidden_size: int | None
    size_bytes: int


def read_model_facts(card: ModelCard) -> ModelFacts:
    """Read the model's files. This blocks, so call it on a thread."""
    config = read_json_object(Path(card.model_dir, "config.json"))
    weights = (path.stat().st_size for path in list_weight_files(card.model_dir) if path.exists())
    return ModelFacts(
        family=str(config.get("model_type", "")),
        hidden_size=(config.get("text_config") or config).get("hidden_size"),
        size_bytes=card.gguf.size_bytes if card.gguf else sum(weights),
    )


def render_listing(model: ServedModel, name: str, facts: ModelFacts) -> Json:
    """Return the entry of /api/tags for one of the model's names."""
    identity = f"{name} {model.card.tokenizer_digest} {facts.size_bytes}"
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(model.created, UTC),
        "size": facts.size_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _render_details(model.card, name, facts),
    }


def render_description(model: ServedModel, name: str, facts: ModelFacts) -> Json:
    """Return the response of /api/show."""
    card = model.card
    info = {
        "general.architecture": facts.family,
        "general.basename": name,
        "general.parameter_count": card.gguf.num_parameters if card.gguf else None,
        # Clients size their prompts by this, so it is the context in force and not the model's.
        f"{facts.family}.context_length": model.context_length,
        f"{facts.family}.embedding_length": facts.hidden_size,
    }
    defaults = {OPTION_NAMES[field]: value for field, value in card.default_sampling.items()}
    parameters = {"num_ctx": model.context_length} | defaults
    return {
        "modified_at": datetime.fromtimestamp(model.created, UTC),
        "template": card.chat_templates.get("default", ""),
        "parameters": "\n".join(f"{option} {value}" for option, value in parameters.items()),
        "details": _render_details(card, name, facts),
        "model_info": {key: value for key, value in info.items() if value is not None},
        "capabilities": _list_capabilities(model),
    }


def _render_details(card: ModelCard, name: str, facts: ModelFacts) -> Json:
    return {
        "parent_model": "" if name in card.names else card.name,
        "format": "gguf" if card.gguf else "safetensors",
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": _format_count(card.gguf.num_parameters) if card.gguf else "",
        "quantization_level": card.gguf.quantization if card.gguf else "",
    }


def _list_capabilities(model: ServedModel) -> list[str]:
    if model.task != "generate":
        return ["embedding"] if model.task == "embed" else []
    optional = {
        "tools": model.card.tool_parser,
        "thinking": model.card.reasoning_parser,
        "vision": all("image" in engine.media for engine in model.engines),
    }
    return ["completion", *(name for name, is_present in optional.items() if is_present)]


def _format_count(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
