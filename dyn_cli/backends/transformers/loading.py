"""Loads a model, having refused those that paged attention would get wrong."""

import argparse
from typing import Any

import torch
import transformers

from dyn_cli.backends.transformers.attention import paged_attention
from dyn_cli.backends.transformers.packed_linear import pack_linear_layers
from dyn_cli.core.errors import ConfigError

_ATTENTION = "dyn_paged"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_DEFAULT_CONTEXT = 2048


def unsupported(config: Any, reason: str) -> ConfigError:
    return ConfigError(
        f"The transformers backend cannot serve {config.model_type} models: {reason}. "
        "Try --backend vllm."
    )


def load_config(args: argparse.Namespace) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(
            args.model, trust_remote_code=args.trust_remote_code
        )
    except (OSError, ValueError) as error:
        reason = str(error).replace("argument `trust_remote_code=True`", "flag --trust-remote-code")
        raise ConfigError(f"transformers cannot read the model's config: {reason}") from error
    text = config.get_text_config()
    if config.is_encoder_decoder:
        raise unsupported(config, "they are not decoder-only")
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise unsupported(config, f"they have {', '.join(sorted(others))} layers")
    return config


def context_limit(config: Any) -> int:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the model switches frequencies, for every sequence in the batch.
        return int(rope["original_max_position_embeddings"])
    return int(getattr(text, "max_position_embeddings", None) or _DEFAULT_CONTEXT)


def load_model(args: argparse.Namespace, config: Any, device: torch.device) -> Any:
    transformers.AttentionInterface.register(_ATTENTION, paged_attention)
    transformers.logging.disable_progress_bar()
    # Most CPUs emulate 16-bit arithmetic, several times slower.
    dtype = "float32" if args.dtype == "auto" and device.type == "cpu" else args.dtype
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, config=config, dtype=dtype, trust_remote_code=args.trust_remote_code
        )
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"transformers cannot load the model: {cause}") from error
    if not model.is_backend_compatible():
        raise unsupported(config, "their attention cannot be replaced")
    model.set_attn_implementation(_ATTENTION)
    model.to(device).eval().requires_grad_(False)
    if device.type == "cpu" and model.dtype == torch.float32:
        pack_linear_layers(model)
    return model
