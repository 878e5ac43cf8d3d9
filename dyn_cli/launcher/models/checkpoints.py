"""Checks a new checkpoint or LoRA adapter against the running model, before an engine sees it.

Engines report success for a checkpoint that lacks most of its layers, and some die of wrong shapes.
"""

import hashlib
import os.path
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.revision import (
    AdapterRevision,
    WeightsRevision,
    fingerprint_files,
    list_weight_files,
)
from dyn_cli.processing.model_files import read_json_object

_MAX_HEADER_BYTES = 10**8
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_LORA_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_VERSION = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)  # It goes into a header.
# A checkpoint may or may not repeat the embeddings here, if the model ties the two.
_TIED_TENSOR = "lm_head.weight"


class _TensorHeader(msgspec.Struct):
    """An entry of a safetensors file's header. The one for its metadata has none of the fields."""

    dtype: str = ""
    shape: list[int] = []
    data_offsets: tuple[int, int] = (0, 0)

    @property
    def is_float(self) -> bool:
        return self.dtype in ("F64", "F32", "F16", "BF16")


_Tensors = dict[str, _TensorHeader]


def check_weights(path: str, version: str | None, model_dir: str) -> WeightsRevision:
    """Return the revision for the checkpoint in `path`, or raise `ConfigError`."""
    if version is not None and not _VERSION.fullmatch(version):
        raise ConfigError("A weight version has up to 128 letters, digits and the signs ._:/=+-")
    directory = _find_directory(path)
    files = list_weight_files(directory)
    if not files:
        raise ConfigError(f"{directory} has no .safetensors files. Save the checkpoint as those.")
    new, old = _read_headers(files), _read_headers(list_weight_files(model_dir))
    if read_json_object(Path(model_dir, "config.json")).get("tie_word_embeddings", True):
        new.pop(_TIED_TENSOR, None)
        old.pop(_TIED_TENSOR, None)
    for name, tensor in old.items():
        if name not in new:
            raise ConfigError(
                f"{directory} lacks {len(old.keys() - new.keys())} of the model's {len(old)} "
                f"tensors, such as {name}. Pass a whole checkpoint, once it has been written."
            )
        if new[name].shape != tensor.shape:
            raise ConfigError(
                f"{name} has the shape {new[name].shape} in {directory}, and {tensor.shape} in the "
                "running model. To serve another architecture, use `dyn reload`."
            )
        if new[name].dtype != tensor.dtype and not (new[name].is_float and tensor.is_float):
            raise ConfigError(
                f"{name} has the type {new[name].dtype} in {directory}, and {tensor.dtype} in the "
                "running model. To change the quantization, use `dyn reload`."
            )
    if old and new.keys() - old.keys():
        raise ConfigError(
            f"{directory} has tensors that the running model lacks, such as "
            f"{min(new.keys() - old.keys())}. To serve another architecture, use `dyn reload`."
        )
    digest = fingerprint_files(files)
    return WeightsRevision(str(directory), digest, version or digest[:12])


def check_adapter(path: str, model_dir: str, copies_dir: Path | None) -> AdapterRevision:
    """Return the revision for the LoRA adapter in `path`, or raise `ConfigError`.

    The files are copied into `copies_dir` first. Engines may read them again at any time, and
    trainers overwrite theirs.
    """
    directory = _find_directory(path)
    try:
        config, weights = ((directory / name).read_bytes() for name in _ADAPTER_FILES)
    except OSError as error:
        raise ConfigError(
            f"{error.filename} cannot be read: {error.strerror}. Pass a directory that PEFT has "
            "saved a LoRA adapter to."
        ) from error
    if read_json_object(directory / _ADAPTER_FILES[0]).get("peft_type", "LORA") != "LORA":
        raise ConfigError(f"{directory} holds another kind of adapter than LoRA.")
    _check_lora_shapes(directory, _read_headers(list_weight_files(model_dir)))
    digest = hashlib.sha256(config + weights).hexdigest()[:32]
    if copies_dir is None:
        return AdapterRevision(str(directory), digest)
    copy = copies_dir / digest
    if not copy.exists():
        copy.mkdir(parents=True)
        try:
            for name, data in zip(_ADAPTER_FILES, (config, weights), strict=True):
                (copy / name).write_bytes(data)
        except OSError as error:
            shutil.rmtree(copy)
            raise ConfigError(f"The adapter cannot be copied to {copy}: {error}.") from error
    return AdapterRevision(str(copy), digest)


def _check_lora_shapes(directory: Path, model: _Tensors) -> None:
    tensors = _read_headers([directory / _ADAPTER_FILES[1]])
    matches = list(filter(None, map(_LORA_TENSOR.fullmatch, tensors)))
    if not matches:
        raise ConfigError(f"{directory} has no LoRA weights.")
    # Engines and vision models prefix the names, so only the last parts are compared.
    layer_kinds = {name.split(".")[-2] for name in model if "." in name}
    if model and layer_kinds.isdisjoint(match[1].split(".")[-1] for match in matches):
        raise ConfigError(
            f"The model has none of the adapter's layers, such as {matches[0][1]}. The adapter was "
            "trained for another model."
        )
    for module in dict.fromkeys(match[1] for match in matches):
        down, up = (tensors.get(f"base_model.model.{module}.lora_{side}.weight") for side in "AB")
        if not (down and up and len(down.shape) == len(up.shape) >= 2):
            raise ConfigError(f"{directory} lacks a matrix for {module}. Pass a whole adapter.")
        if len(down.shape) == 2 and down.shape[0] != up.shape[1]:
            raise ConfigError(f"The two matrices of {module} in {directory} differ in rank.")
        # Quantized checkpoints pack their weights. GPT-2's are transposed.
        base, sizes = model.get(f"{module}.weight"), [up.shape[0], down.shape[1]]
        is_plain = base and base.is_float and len(base.shape) == 2
        if base and is_plain and sorted(sizes) != sorted(base.shape):
            raise ConfigError(
                f"The adapter's {module} has the shape {sizes}, which does not fit the model's "
                f"{base.shape}. The adapter was trained for another model."
            )


def _find_directory(path: str) -> Path:
    directory = Path(path).absolute()
    if not os.path.isdir(directory):  # noqa: PTH112 (pathlib's version raises for an overlong name)
        raise ConfigError(f"{path} is not a directory on the server's machine.")
    return directory


def _read_headers(files: Iterable[Path]) -> _Tensors:
    """Read the headers of safetensors files, and reject a file that is cut short."""
    tensors: _Tensors = {}
    for path in files:
        try:
            with path.open("rb") as file:
                header_bytes = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
                header = msgspec.json.decode(file.read(header_bytes), type=dict[str, _TensorHeader])
            size = 8 + header_bytes + max((t.data_offsets[1] for t in header.values()), default=0)
            if path.stat().st_size < size:
                raise ValueError("it is cut short")
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise ConfigError(
                f"{path} is not a whole safetensors file: {error}. Wait until it has been written."
            ) from error
        tensors |= {name: each for name, each in header.items() if each.dtype}
    return tensors
