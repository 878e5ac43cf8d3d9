"""Converts models in Hugging Face's format to GGUF files, with llama.cpp's `gguf` package."""

import json

import gguf
import numpy as np
from msgspec.structs import replace
from safetensors import deserialize

from dyn_cli.processing.gguf.conversion import convert_metadata
from tests.support.models import model_dir, read_card

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "lfm2": gguf.MODEL_ARCH.LFM2,
}


def convert_to_gguf(directory, path, quantization="F32", metadata=None, **writer_options):
    """Write a Llama, Gemma 3 or LFM2 model that has the test model's tokenizer, and return `path`.

    `quantization` is a type that the `gguf` package can compute: F32, F16, Q8_0 or Q4_0.
    """
    config = json.loads((directory / "config.json").read_text())
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **writer_options)
    prefix = "ALL" if quantization == "F32" else "MOSTLY"
    writer.add_file_type(gguf.LlamaFileType[f"{prefix}_{quantization}"])
    _add_hyperparameters(writer, config)
    _add_metadata(writer, build_vocabulary(config["vocab_size"]) | (metadata or {}))
    gguf.SpecialVocab(directory).add_to_gguf(writer, quiet=True)  # the special ids and the template
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, weights in _read_tensors(directory / "model.safetensors"):
        weights = _adapt_tensor(name, weights, config)
        is_matrix = weights.ndim == 2 and not name.endswith("conv.conv.weight")
        kind = gguf.GGMLQuantizationType[quantization if is_matrix else "F32"]
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        if name == "model.embedding_norm.weight":  # LFM2's last norm
            gguf_name = "token_embd_norm.weight"
        writer.add_tensor(gguf_name, gguf.quantize(weights, kind), raw_dtype=kind)
    _finish_file(writer)
    return path


def write_metadata(path, metadata, architecture="llama"):
    """Write a file that has these keys and no weights, and return `path`."""
    writer = gguf.GGUFWriter(path, architecture)
    _add_metadata(writer, metadata)
    _finish_file(writer)
    return path


def build_vocabulary(size=None, **changes):
    """Return the keys under `tokenizer.ggml` for the first `size` tokens of the test model."""
    tokenizer = json.loads((model_dir() / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)[:size]
    types = [gguf.TokenType.NORMAL] * len(tokens)
    for added in tokenizer["added_tokens"]:
        types[added["id"]] = gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    vocabulary = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": list(map(int, types)),
        "merges": [merge for merge in merges if ids[merge.replace(" ", "")] < len(tokens)],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (vocabulary | changes).items()}


def read_gguf_card(path):
    """Return a GGUF file's card. Its small files go into a new directory beside it."""
    converted, directory = convert_metadata(path), path.with_suffix("")
    directory.mkdir()
    for name, data in converted.files.items():
        (directory / name).write_bytes(data)
    return replace(read_card(directory), gguf=converted.gguf)


def _add_metadata(writer, metadata):
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        is_integer = kind == gguf.GGUFValueType.INT32  # llama.cpp insists on unsigned ones
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_integer else kind)


def _finish_file(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_hyperparameters(writer, config):
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    kv_heads, rope = config["num_key_value_heads"], config.get("rope_parameters") or config
    if config["model_type"] == "gemma3_text":
        writer.add_sliding_window(config["sliding_window"])
        rope = rope["full_attention"]
    if config["model_type"] == "lfm2":
        writer.add_shortconv_l_cache(config["conv_L_cache"])
        kv_heads = [0 if kind == "conv" else kv_heads for kind in config["layer_types"]]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps") or config["norm_eps"])


def _read_tensors(path):
    """Yield each tensor as float32. numpy has no bfloat16, which is the upper half of a float32."""
    for name, tensor in sorted(deserialize(path.read_bytes()), key=lambda entry: entry[0]):
        if tensor["dtype"] == "BF16":
            values = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view("f")
        else:
            values = np.frombuffer(tensor["data"], np.float32)
        yield name, values.reshape(tensor["shape"])


def _adapt_tensor(name, weights, config):
    """Apply the changes that llama.cpp expects a converter to have made."""
    if config["model_type"] == "gemma3_text" and name.endswith("norm.weight"):
        return weights + 1
    if name.endswith("conv.conv.weight"):
        return weights.squeeze(1)
    heads = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
    key = heads.get(name.split(".")[-2])
    if config["model_type"] == "llama" and key:
        # transformers pairs the two halves of a head for RoPE, and llama.cpp pairs neighbours.
        halves = weights.reshape(config[key], 2, -1, weights.shape[1])
        return halves.swapaxes(1, 2).reshape(weights.shape)
    return weights
