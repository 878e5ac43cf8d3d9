"""The model that tests serve."""

import functools
import json
from pathlib import Path

import huggingface_hub as hub
import tokenizers

from dyn_cli.processing.model_files import read_model_card

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
SMALL_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")


@functools.cache
def model_dir(*, weights=False):
    for name in (*SMALL_FILES, *["model.safetensors"] * weights):
        path = hub.try_to_load_from_cache(MODEL, name)
        if not isinstance(path, str):
            path = hub.hf_hub_download(MODEL, name)
    return Path(path).parent


@functools.cache
def download_model(name, *, weights=True):
    """Return the directory of another small model, which the first call downloads."""
    patterns = ["*.json", "*.txt", *["model.safetensors"] * weights]
    options = {"allow_patterns": patterns, "ignore_patterns": ["onnx/*", "openvino/*"]}
    return Path(hub.snapshot_download(name, **options))


def copy_model(folder, **changes):
    """Copy the model's small files. `config={...}` changes keys of config.json, and so on."""
    folder.mkdir(exist_ok=True)
    for name in SMALL_FILES:
        data = (model_dir() / name).read_bytes()
        if change := changes.get(name.removesuffix(".json")):
            data = json.dumps(json.loads(data) | change).encode()
        (folder / name).write_bytes(data)
    return folder


def copy_model_with_tokens(folder, special_tokens):
    """Copy the model's small files, with more special tokens in its vocabulary."""
    tokenizer = tokenizers.Tokenizer.from_file(str(model_dir() / "tokenizer.json"))
    tokenizer.add_special_tokens(special_tokens)
    added = tokenizer.get_added_tokens_decoder()
    decoder = {n: {"content": token.content, "special": True} for n, token in added.items()}
    config = {"vocab_size": tokenizer.get_vocab_size()}
    copy_model(folder, config=config, tokenizer_config={"added_tokens_decoder": decoder})
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def read_card(folder, **options):
    return read_model_card(names=["model"], model_dir=folder, tokenizer_dir=folder, **options)


def model_without_tokenizer_json(folder):
    """Copy the model with its tokenizer in the older format, which only transformers loads."""
    file = copy_model(folder) / "tokenizer.json"
    tokenizers.Tokenizer.from_file(str(file)).model.save(str(folder))
    file.unlink()
    return folder
