"""Runs embedding models and classifiers on SGLang, and rejects those that it gets wrong."""

import argparse
import json
import secrets
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

from sglang.srt.managers.io_struct import EmbeddingReqInput

from dyn_cli.backends.common.pooling import apply_activation
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Request
from dyn_cli.processing.model_files import read_config

_IDENTITY = "torch.nn.modules.linear.Identity"


def configure_pooling(args: argparse.Namespace, card: ModelCard) -> None:
    """Add the settings that the model needs, or raise if its embeddings would be wrong."""
    model_type = str(read_config(Path(card.model_dir)).get("model_type"))
    is_encoder = "bert" in model_type
    args.is_embedding = True
    if is_encoder:  # Each token attends to later ones too, so no prefix can be computed alone.
        args.disable_radix_cache, args.chunked_prefill_size = True, -1
    if card.task == "classify":
        # dyn applies the activation, because only some of SGLang's classifiers do.
        overrides = {"sbert_ce_default_activation_function": _IDENTITY, "sentence_transformers": {}}
        args.json_model_override_args = json.dumps(
            json.loads(args.json_model_override_args) | overrides
        )
        return
    config, method = card.pooling, "cls" if is_encoder else "lasttoken"
    differences = [f"the module {name}" for name in config.other_modules]
    if config.method not in (None, method):
        differences.append(f"{config.method} pooling, where SGLang uses {method} pooling")
    if not config.normalizes:
        differences.append("embeddings that are not normalized")
    if differences and not model_type.startswith("gemma3"):  # SGLang has EmbeddingGemma's modules.
        raise ConfigError(
            f"SGLang would return wrong embeddings for {card.name}, which has {differences[0]}. "
            "Pass --backend vllm or --backend transformers."
        )


async def pool(manager: Any, card: ModelCard, request: Request) -> Sequence[float]:
    """Return a request's embedding or scores from SGLang's tokenizer manager."""
    params = request.pooling
    assert params
    if card.task != "classify" and params.use_activation is False:
        raise InvalidRequest("SGLang always normalizes embeddings.", "use_activation")
    inputs: dict[str, Any] = {"input_ids": request.token_ids}
    if params.second_segment is not None:  # SGLang makes segment ids only from text.
        inputs = {"text": [list(params.pair_texts or ())], "is_cross_encoder_request": True}
    rid = f"dyn-{request.id}-{secrets.token_hex(6)}"
    message = EmbeddingReqInput(
        **inputs, rid=[rid] if "text" in inputs else rid, lora_path=request.adapter
    )
    try:
        async with aclosing(manager.generate_request(message, None)) as results:
            result = await anext(results)
    except ValueError as error:
        raise InvalidRequest(f"SGLang rejects this request: {error}") from error
    values = (result[0] if isinstance(result, list) else result)["embedding"]
    values = values if isinstance(values, list) else [values]
    return apply_activation(values, card.pooling, params) if card.task == "classify" else values
