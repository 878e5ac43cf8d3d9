"""A LoRA adapter for the test model, with random weights that visibly change its answers."""

import json

import torch
from safetensors.torch import save_file

from tests.support.models import MODEL, model_dir

_RANK = 8


def make_adapter(folder):
    config = json.loads((model_dir() / "config.json").read_text())
    width, random = config["hidden_size"], torch.Generator().manual_seed(0)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight": (
            torch.randn(shape, generator=random) / 8
        )
        for layer in range(config["num_hidden_layers"])
        for side, shape in (("A", (_RANK, width)), ("B", (width, _RANK)))
    }
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": MODEL}
    settings |= {"r": _RANK, "lora_alpha": _RANK, "target_modules": ["o_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
