"""LoRA adapters with random weights, which visibly change a model's output."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file

_RANK = 8


def make_adapter(directory, model_dir, seed=0):
    """Save an adapter for the attention output projections of the Llama model in `model_dir`."""
    config = json.loads((model_dir / "config.json").read_text())
    hidden_size, heads = config["hidden_size"], config["num_attention_heads"]
    attention_size = heads * config.get("head_dim", hidden_size // heads)
    generator = torch.Generator().manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight": (
            torch.randn(shape, generator=generator) / 8
        )
        for layer in range(config["num_hidden_layers"])
        for side, shape in (("A", (_RANK, attention_size)), ("B", (hidden_size, _RANK)))
    }
    directory.mkdir(exist_ok=True)
    save_file(weights, directory / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": "base"}
    settings |= {"r": _RANK, "lora_alpha": _RANK, "target_modules": ["o_proj"], "bias": "none"}
    (directory / "adapter_config.json").write_text(json.dumps(settings))
    return directory


def merge_adapter(model, adapter):
    """Return a copy of a transformers model with the adapter added in, as a reference."""
    merged, tensors = copy.deepcopy(model), load_file(adapter / "adapter_model.safetensors")
    for n, layer in enumerate(merged.model.layers):
        name = f"base_model.model.model.layers.{n}.self_attn.o_proj"
        update = tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]
        layer.self_attn.o_proj.weight.data += update
    return merged


def build_lora_flags(engine, adapter):
    """Return the flags that make a real engine serve `adapter` under the name `odd`."""
    return {
        "vllm": ("--enable-lora", "--lora-modules", f"odd={adapter}"),
        "sglang": ("--lora-backend", "torch_native", "--lora-paths", f"odd={adapter}"),
    }[engine.name]
