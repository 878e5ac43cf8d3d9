"""Tiny models with random weights, which load in milliseconds."""

import json
import shutil

import torch
import transformers
from safetensors.torch import save_file

from tests.support.models import copy_model

_TINY_CONFIG = {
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


def make_tiny_model(directory, model_type="llama", *, seed=0, **changes):
    """Save a model beside the test model's tokenizer, and return it with eager attention."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **_TINY_CONFIG | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(copy_model(directory))
    return model.eval()


def greedy(model, prompt, max_tokens):
    """Return the tokens that transformers generates greedily, as the reference for an engine."""
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=max_tokens,
        do_sample=False,
        eos_token_id=None,
    )
    return output[0, len(prompt) :].tolist()


# A head size that vLLM's CPU attention has a kernel for, and the test model's whole vocabulary.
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


def make_layout(directory, layout):
    return make_tiny_model(directory, **FOR_ENGINES | LAYOUTS[layout])


def make_verifiable_model(directory):
    """Save a random model on which no check of `dyn verify` has to be skipped."""
    model = make_tiny_model(directory, **FOR_ENGINES | {"max_position_embeddings": 2048})
    with torch.no_grad():
        model.lm_head.weight *= 0.15  # so that a penalty of 2 changes the likeliest token
        model.lm_head.weight[model.config.eos_token_id] *= 2  # so that responses end by themselves
    model.save_pretrained(directory)
    return directory


def set_end_tokens(directory, *, in_configs, in_tokenizer):
    """Make the config files and the tokenizer disagree about the end tokens, as real models do.

    Gemma's and GLM's config files list more end tokens than their tokenizers, and Qwen's fewer.
    """
    for name, key, value in (
        ("config.json", "eos_token_id", in_configs),
        ("generation_config.json", "eos_token_id", in_configs),
        ("tokenizer_config.json", "eos_token", in_tokenizer),
    ):
        settings = json.loads((directory / name).read_text()) | {key: value}
        (directory / name).write_text(json.dumps(settings))


def make_mistral_format(directory, tokenizer_file, name, vocab_size):
    """Save a model as Mistral publishes it, without config.json or tokenizer.json."""
    torch.manual_seed(0)
    directory.mkdir(exist_ok=True)
    shutil.copy(tokenizer_file, directory / name)
    params = {"dim": 64, "n_layers": 1, "head_dim": 32, "hidden_dim": 64, "n_heads": 2}
    params |= {"n_kv_heads": 2, "norm_eps": 1e-5, "vocab_size": vocab_size, "rope_theta": 1e4}
    (directory / "params.json").write_text(json.dumps(params | {"max_position_embeddings": 1024}))
    square = [f"attention.w{n}" for n in "qkvo"] + [f"feed_forward.w{n}" for n in "123"]
    weights = {f"layers.0.{n}": torch.randn(64, 64) / 8 for n in square}
    weights |= {n: torch.ones(64) for n in ("layers.0.attention_norm", "layers.0.ffn_norm", "norm")}
    weights |= {n: torch.randn(vocab_size, 64) / 8 for n in ("tok_embeddings", "output")}
    save_file(
        {f"{n}.weight": t for n, t in weights.items()}, directory / "consolidated.safetensors"
    )
    return directory
