"""The model's small files, for frontends that have no copy."""

from pathlib import Path

from dyn_cli.ipc.control import ModelSpec
from dyn_cli.ipc.link import ModelFiles

_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer*")
_MAX_FILE_BYTES = 64 * 2**20


def model_files(model: ModelSpec) -> ModelFiles:
    """No code and no weights. The tokenizer's folder has the last word."""
    folders = map(Path, (model.card.model_dir, model.card.tokenizer_dir))
    found = {p.name: p for folder in folders for pattern in _PATTERNS for p in folder.glob(pattern)}
    wanted = (path for path in found.values() if path.is_file() and path.suffix != ".py")
    small = (path for path in wanted if path.stat().st_size <= _MAX_FILE_BYTES)
    return ModelFiles(model, {path.name: path.read_bytes() for path in small})
