"""Applies LoRA adapters to the rows of a packed batch, so that each request can have its own."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from dyn_cli.backends.batching.scheduler import TokenChunk
from dyn_cli.core.errors import ConfigError
from dyn_cli.processing.model_files import read_json_object

_PREFIX, _A_SUFFIX, _B_SUFFIX = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
_UNSUPPORTED_SETTINGS = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern")


class _LoraLayer(NamedTuple):
    """The two matrices that one adapter adds to one linear layer. `up` includes the scale."""

    down: Tensor
    up: Tensor


class LoraAdapters:
    """The adapters of one model, as forward hooks. Call its methods on the torch thread."""

    def __init__(self) -> None:
        self._adapters: dict[str, dict[str, _LoraLayer]] = {}
        self._hooked: set[str] = set()
        self._rows: list[tuple[slice, dict[str, _LoraLayer]]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._adapters

    def load(self, model: Any, name: str, path: str) -> None:
        config = read_json_object(Path(path, "adapter_config.json"))
        tensors = load_file(Path(path, "adapter_model.safetensors"))
        modules = dict(model.named_modules())
        layers = {}
        for key in [key for key in tensors if key.endswith(_A_SUFFIX)]:
            module = key.removeprefix(_PREFIX).removesuffix(_A_SUFFIX)
            if module in modules and module != "lm_head":
                down, up = tensors.pop(key), tensors.pop(_PREFIX + module + _B_SUFFIX)
                rank = math.sqrt(len(down)) if config.get("use_rslora") else len(down)
                up = up.float() * config.get("lora_alpha", 8) / rank
                layers[module] = _LoraLayer(*(m.to(model.device, model.dtype) for m in (down, up)))
        unsupported = [*filter(config.get, _UNSUPPORTED_SETTINGS), *tensors]
        if unsupported:
            raise ConfigError(
                f"The transformers backend cannot apply {unsupported[0]} of this LoRA adapter. "
                "Merge the adapter into the model, or try --backend vllm."
            )
        self._adapters[name] = layers
        self._add_hooks(model)

    def unload(self, name: str) -> None:
        del self._adapters[name]

    def move_to(self, model: Any) -> None:
        """Apply the adapters to a model that replaces the earlier one."""
        self._hooked.clear()
        self._add_hooks(model)

    def select(self, chunks: Sequence[TokenChunk]) -> None:
        """Choose the adapters of the next forward pass, which computes these chunks."""
        self._rows, start = [], 0
        for chunk in chunks:
            end = start + chunk.end - chunk.start
            layers = self._adapters.get(chunk.seq.request.adapter or "")
            if layers:
                self._rows.append((slice(start, end), layers))
            start = end

    def _add_hooks(self, model: Any) -> None:
        for module in {name for each in self._adapters.values() for name in each} - self._hooked:
            model.get_submodule(module).register_forward_hook(partial(self._add_update, module))
            self._hooked.add(module)

    def _add_update(self, name: str, _: object, inputs: tuple[Tensor], output: Tensor) -> None:
        for rows, layers in self._rows:
            if name in layers:
                output[..., rows, :] += (
                    inputs[0][..., rows, :] @ layers[name].down.T @ layers[name].up.T
                )
