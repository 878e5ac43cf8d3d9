"""Models with a few random weights, which load in milliseconds."""

import json
import shutil

import torch
import transformers
from safetensors.torch import save_file

from tests.support.models import copy_model

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "vocab_size": 128,
    "initializer_range": 0.4,  # large enough that attention changes the likeliest token
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_tiny_model(folder, model_type="llama", **changes):
    """Saves a model beside the test model's tokenizer, and returns it with eager attention."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(copy_model(folder))
    return model.eval()


def greedy(model, prompt, max_tokens):
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=max_tokens,
        do_sample=False,
        eos_token_id=None,
    )
    return output[0, len(prompt) :].tolist()


# Heads that vLLM's CPU attention has kernels for, and the test model's whole vocabulary.
FOR_ENGINES = {
    "hidden_size": 64,
    "head_dim": 32,
    "vocab_size": 49152,
    "max_position_embeddings": 1024,
}
WINDOW = 64
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1}
LAYOUTS = {
    "window": {"model_type": "mistral", "sliding_window": WINDOW},
    "full and window": {
        "model_type": "gemma3_text",
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "tie_word_embeddings": False,  # or a random model repeats its last token
    },
    "mamba": {
        "model_type": "mamba2",
        "intermediate_size": 128,
        "num_heads": 4,
        "state_size": 16,
        "n_groups": 1,
    },
    "full and mamba": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "num_attention_heads": 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
        **_MAMBA,
    },
}


def make_layout(folder, layout):
    return make_tiny_model(folder, **FOR_ENGINES | LAYOUTS[layout])


def set_end_tokens(folder, *, in_configs, in_tokenizer):
    """Gemma's and GLM's configs list more end tokens than their tokenizers, and Qwen's fewer."""
    for name, key, value in (
        ("config.json", "eos_token_id", in_configs),
        ("generation_config.json", "eos_token_id", in_configs),
        ("tokenizer_config.json", "eos_token", in_tokenizer),
    ):
        settings = json.loads((folder / name).read_text()) | {key: value}
        (folder / name).write_text(json.dumps(settings))


def make_mistral_format(folder, tokenizer_file, name, vocab_size):
    """Saves a model as Mistral publishes it: no config.json, and no tokenizer.json."""
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    shutil.copy(tokenizer_file, folder / name)
    params = {"dim": 64, "n_layers": 1, "head_dim": 32, "hidden_dim": 64, "n_heads": 2}
    params |= {"n_kv_heads": 2, "norm_eps": 1e-5, "vocab_size": vocab_size, "rope_theta": 1e4}
    (folder / "params.json").write_text(json.dumps(params | {"max_position_embeddings": 1024}))
    square = [f"attention.w{n}" for n in "qkvo"] + [f"feed_forward.w{n}" for n in "123"]
    weights = {f"layers.0.{n}": torch.randn(64, 64) / 8 for n in square}
    weights |= {n: torch.ones(64) for n in ("layers.0.attention_norm", "layers.0.ffn_norm", "norm")}
    weights |= {n: torch.randn(vocab_size, 64) / 8 for n in ("tok_embeddings", "output")}
    save_file({f"{n}.weight": t for n, t in weights.items()}, folder / "consolidated.safetensors")
    return folder
