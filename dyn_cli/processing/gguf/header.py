"""Reads the metadata and the tensor shapes at the start of a GGUF file.

The `gguf` package's reader makes numpy arrays for every string, which takes many seconds for a
large vocabulary.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dyn_cli.core.errors import ConfigError

SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
"""The end of the name of a split model's part, as in `model-00001-of-00003.gguf`."""

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBER_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class GgufHeader:
    """All of a GGUF file that comes before its weights."""

    metadata: dict[str, Any]
    num_parameters: int


def list_part_names(name: str) -> list[str]:
    """Return the names of all parts of the model that the file `name` belongs to, in order."""
    match = SPLIT_SUFFIX.search(name)
    if not match:
        return [name]
    numbers = range(1, max(1, int(match[2])) + 1)
    return [SPLIT_SUFFIX.sub(f"-{number:05}-of-{match[2]}", name) for number in numbers]


def read_header(path: Path) -> GgufHeader:
    """Return the header of one file, or raise `ConfigError`."""
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise ConfigError(
                    f"{path} is not a GGUF file: it does not begin with `GGUF`. Download it again. "
                    "In a git clone, run `git lfs pull`."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _HeaderReader(data).read()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (struct.error, ValueError, OverflowError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "it is cut short or damaged"
        raise ConfigError(
            f"The header of {path} cannot be read: {cause}. Download or convert the model again."
        ) from error


class _HeaderReader:
    """A position in a GGUF file, from which each method reads one item."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._offset = len(_MAGIC)

    def read(self) -> GgufHeader:
        version, num_tensors, num_keys = self._unpack("IQQ")
        if version not in _VERSIONS:
            raise ValueError(f"its version is {version}, and dyn reads versions 2 and 3")
        metadata = {}
        for _ in range(num_keys):
            (key,) = self._read_strings(1)
            (value_type,) = self._unpack("I")
            (metadata[key],) = self._read_values(value_type, 1)
        return GgufHeader(metadata, sum(self._read_tensor_size() for _ in range(num_tensors)))

    def _read_tensor_size(self) -> int:
        self._read_strings(1)
        (num_dimensions,) = self._unpack("I")
        if not 1 <= num_dimensions <= 4:
            raise ValueError(f"a tensor has {num_dimensions} dimensions")
        *shape, _type, _offset = self._unpack(f"{num_dimensions}QIQ")
        size: int = math.prod(shape)
        return size

    def _read_values(self, value_type: int, count: int) -> list[Any]:
        if value_type == _STRING:
            return self._read_strings(count)
        if value_type == _ARRAY:
            return [self._read_values(*self._unpack("IQ")) for _ in range(count)]
        if value_type not in _NUMBER_FORMATS:
            raise ValueError(f"a value has the unknown type {value_type}")
        return list(self._unpack(f"{count}{_NUMBER_FORMATS[value_type]}"))

    def _read_strings(self, count: int) -> list[str]:
        data, offset, strings = self._data, self._offset, []
        for _ in range(count):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            if offset > len(data):
                raise ValueError("it is cut short or damaged")
            strings.append(data[start:offset].decode(errors="replace"))
        self._offset = offset
        return strings

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{layout}")
        return values
