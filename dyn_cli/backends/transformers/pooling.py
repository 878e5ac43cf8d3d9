"""Runs embedding models and classifiers, with the pooling that the model's own files ask for."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from dyn_cli.backends.common.pooling import apply_activation, should_normalize
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.model_tasks import ModelTask
from dyn_cli.core.request import Request

# Each function gets the hidden states of one input, without padding.
_POOLING_METHODS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
}


def check_embedding_model(card: ModelCard) -> None:
    """Reject a model whose embeddings would differ from those of sentence-transformers."""
    config = card.pooling
    unsupported = [f"the module {name}" for name in config.other_modules]
    if config.method not in (None, *_POOLING_METHODS):
        unsupported.append(f"the pooling mode {config.method}")
    if unsupported:
        raise ConfigError(
            f"The transformers backend cannot serve {card.name}, which has {unsupported[0]} of "
            "sentence-transformers. Try --backend vllm."
        )


def count_positions(model: Any, model_limit: int) -> int:
    """Return the longest input. RoBERTa and MPNet number their positions from after the padding."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    return model_limit if padding_index is None else model_limit - int(padding_index) - 1


class TorchPooler:
    """Computes one padded batch at a time, on the torch thread."""

    def __init__(
        self, model: Any, card: ModelCard, task: ModelTask, torch_thread: ThreadPoolExecutor
    ) -> None:
        self._model = model
        self._config = card.pooling
        self._task = task
        self._torch_thread = torch_thread
        # These are sentence-transformers' defaults for a model that has no modules.json.
        is_causal = any(name.endswith("ForCausalLM") for name in model.config.architectures or ())
        self._pool = _POOLING_METHODS[card.pooling.method or ("lasttoken" if is_causal else "mean")]
        self._takes_segments = (
            "token_type_ids" in inspect.signature(model.forward).parameters
            and getattr(model.config, "type_vocab_size", 0) > 1
        )
        if model.config.pad_token_id is None:  # A decoder's classifier looks for its last token.
            model.config.pad_token_id = next(iter(card.eos_token_ids), 0)

    async def pool_batch(self, requests: list[Request]) -> list[Sequence[float]]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._torch_thread, self._compute, requests)

    @torch.inference_mode()
    def _compute(self, requests: list[Request]) -> list[Sequence[float]]:
        output = self._model(**self._build_inputs(requests))
        results: list[Sequence[float]] = []
        for row, request in enumerate(requests):
            assert request.pooling
            if self._task == "classify":
                logits = output.logits[row].tolist()
                results.append(apply_activation(logits, self._config, request.pooling))
                continue
            vector = self._pool(output.last_hidden_state[row, : len(request.token_ids)].float())
            if should_normalize(self._config, request.pooling):
                vector = torch.nn.functional.normalize(vector, dim=0)
            results.append(vector.tolist())
        return results

    def _build_inputs(self, requests: list[Request]) -> dict[str, Tensor]:
        lengths = [len(request.token_ids) for request in requests]
        width, pad = max(lengths), [self._model.config.pad_token_id]
        rows = [each.token_ids + pad * (width - len(each.token_ids)) for each in requests]
        positions = torch.arange(width)
        inputs = {"input_ids": torch.tensor(rows)}
        if min(lengths) < width:
            inputs["attention_mask"] = (positions < torch.tensor(lengths)[:, None]).long()
        if self._takes_segments:
            starts = [(each.pooling and each.pooling.second_segment) or width for each in requests]
            inputs["token_type_ids"] = (positions >= torch.tensor(starts)[:, None]).long()
        return {name: tensor.to(self._model.device) for name, tensor in inputs.items()}
