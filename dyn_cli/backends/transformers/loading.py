"""Loads a Hugging Face model for paged attention, and rejects those that it would get wrong."""

import argparse
from typing import Any

import torch
import transformers

from dyn_cli.backends.transformers.attention import paged_attention
from dyn_cli.backends.transformers.cpu_linear import replace_linear_layers
from dyn_cli.core.errors import ConfigError

_ATTENTION_NAME = "dyn_paged"
_SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}
_DEFAULT_CONTEXT_LENGTH = 2048


def build_unsupported_error(hf_config: Any, reason: str) -> ConfigError:
    return ConfigError(
        f"The transformers backend cannot serve {hf_config.model_type} models: {reason}. "
        "Try --backend vllm."
    )


def load_hf_config(args: argparse.Namespace) -> Any:
    try:
        hf_config = transformers.AutoConfig.from_pretrained(
            args.model, trust_remote_code=args.trust_remote_code
        )
    except (OSError, ValueError) as error:
        reason = str(error).replace("argument `trust_remote_code=True`", "flag --trust-remote-code")
        raise ConfigError(f"transformers cannot read the model's config: {reason}") from error
    return hf_config


def check_paged_attention(hf_config: Any) -> None:
    """Reject an architecture that cannot generate with paged attention, before its weights load."""
    if hf_config.is_encoder_decoder:
        raise build_unsupported_error(hf_config, "they are not decoder-only")
    layer_types = getattr(hf_config.get_text_config(), "layer_types", None) or ()
    unsupported = sorted(set(layer_types) - _SUPPORTED_LAYER_TYPES)
    if unsupported:
        raise build_unsupported_error(hf_config, f"they have {', '.join(unsupported)} layers")


def get_context_limit(hf_config: Any) -> int:
    """Return the longest context, in tokens, that this backend can serve for the model."""
    text_config = hf_config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length, the model switches RoPE frequencies for every sequence in the batch.
        return int(rope["original_max_position_embeddings"])
    return int(getattr(text_config, "max_position_embeddings", None) or _DEFAULT_CONTEXT_LENGTH)


def load_weights(
    model_class: Any, args: argparse.Namespace, hf_config: Any, device: torch.device
) -> Any:
    """Load the model onto `device`, with one of transformers' `AutoModel` classes."""
    transformers.logging.disable_progress_bar()
    # Most CPUs emulate 16-bit arithmetic, which is several times slower than float32.
    dtype = "float32" if args.dtype == "auto" and device.type == "cpu" else args.dtype
    try:
        model = model_class.from_pretrained(
            args.model, config=hf_config, dtype=dtype, trust_remote_code=args.trust_remote_code
        )
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"transformers cannot load the model: {cause}") from error
    return model.to(device).eval().requires_grad_(False)


def load_model(
    args: argparse.Namespace, hf_config: Any, device: torch.device, *, with_vision: bool = False
) -> Any:
    """Load a model that generates text, and replace its attention with `paged_attention`."""
    transformers.AttentionInterface.register(_ATTENTION_NAME, paged_attention)
    name = "AutoModelForImageTextToText" if with_vision else "AutoModelForCausalLM"
    model = load_weights(getattr(transformers, name), args, hf_config, device)
    if not model.is_backend_compatible():
        raise build_unsupported_error(hf_config, "their attention cannot be replaced")
    # The vision tower keeps its own attention.
    model.set_attn_implementation(
        {"text_config": _ATTENTION_NAME} if with_vision else _ATTENTION_NAME
    )
    if device.type == "cpu" and model.dtype == torch.float32:
        replace_linear_layers(model)
    return model
