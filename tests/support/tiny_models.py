"""Models with a few random weights, which load in milliseconds."""

import torch
import transformers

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
