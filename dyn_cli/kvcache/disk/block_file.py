"""One block as one file: a header, a checksum, and the bytes of each rank in turn."""

import hashlib
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_MAGIC = b"DYNKV\0\0\1"
_FIELDS = struct.Struct("<8s16s16s16s16sQ")
HEADER_BYTES = _FIELDS.size + hashlib.sha256().digest_size
NO_HASH = bytes(16)


class Damaged(Exception):
    """The file is not what was written under its name."""


class Header(NamedTuple):
    space: bytes
    key: bytes
    parent: bytes
    """The key of the block before it, or `NO_HASH`."""
    label: bytes
    """The hash by which the router knows it, or `NO_HASH`."""
    payload_bytes: int


def seal(header: Header, payload: Sequence[memoryview]) -> bytes:
    """What goes before the payload."""
    fields = _FIELDS.pack(_MAGIC, *header)
    return fields + _checksum(fields, payload)


def read(path: Path, payload: Sequence[memoryview]) -> None:
    """Fills `payload`. After an error it holds rubbish."""
    head = bytearray(HEADER_BYTES)
    with path.open("rb") as file:
        parts = (memoryview(head), *payload)
        if any(file.readinto(part) != len(part) for part in parts) or file.read(1):
            raise Damaged(path)
    _parse(path, head)
    if head[_FIELDS.size :] != _checksum(head[: _FIELDS.size], payload):
        raise Damaged(path)


def header_of(path: Path) -> Header:
    """Without a look at the payload, apart from its length."""
    with path.open("rb") as file:
        header = _parse(path, file.read(HEADER_BYTES))
        if os.fstat(file.fileno()).st_size != HEADER_BYTES + header.payload_bytes:
            raise Damaged(path)
    return header


def is_sound(path: Path) -> bool:
    try:
        read(path, [memoryview(bytearray(header_of(path).payload_bytes))])
    except (Damaged, OSError):
        return False
    return True


def _parse(path: Path, head: bytes | bytearray) -> Header:
    if len(head) != HEADER_BYTES:
        raise Damaged(path)
    magic, *fields = _FIELDS.unpack_from(head)
    header = Header(*fields)
    # A sound file under another's name would be the worst kind of wrong.
    if (magic, header.space.hex(), header.key.hex()) != (_MAGIC, path.parent.name, path.stem):
        raise Damaged(path)
    return header


def _checksum(fields: bytes | bytearray, payload: Sequence[memoryview]) -> bytes:
    checksum = hashlib.sha256(fields)  # which CPUs have instructions for, and which frees the GIL
    for part in payload:
        checksum.update(part)
    return checksum.digest()
