"""The format of one block's file, `SPACE/KEY.kv`: a header, a checksum, and the payload.

The payload is the KV of each parallel rank in turn. The SHA-256 checksum covers the header and the
payload, and the header repeats the file's name. A file that is truncated, altered or renamed is
therefore never taken for a valid block.
"""

import hashlib
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_MAGIC = b"DYNKV\0\0\1"
_FIELDS = struct.Struct("<8s16s16s16s16sQ")  # the magic number, then the fields of `BlockHeader`
HEADER_BYTES = _FIELDS.size + hashlib.sha256().digest_size
NO_HASH = bytes(16)


class DamagedBlock(Exception):
    """A file does not hold the block that was written under its name."""


class BlockHeader(NamedTuple):
    """The fields of a block file's header, in their order on disk."""

    space: bytes
    key: bytes
    parent: bytes
    """The key of the block before this one, or `NO_HASH` at the start of a prompt."""
    router_hash: bytes
    """The hash under which the router indexes this block, or `NO_HASH` if that is unknown."""
    payload_bytes: int


def encode_header(header: BlockHeader, payload: Sequence[memoryview]) -> bytes:
    """Return the bytes that precede the payload, checksum included."""
    fields = _FIELDS.pack(_MAGIC, *header)
    return fields + _compute_checksum(fields, payload)


def read_payload(path: Path, payload: Sequence[memoryview]) -> None:
    """Read a block into the buffers of `payload`, and verify it.

    Raise `DamagedBlock` or `OSError` on failure, after which the buffers' contents are undefined.
    """
    head = bytearray(HEADER_BYTES)
    with path.open("rb") as file:
        buffers = (memoryview(head), *payload)
        is_truncated = any(file.readinto(buffer) != len(buffer) for buffer in buffers)
        if is_truncated or file.read(1):
            raise DamagedBlock(path)
    _decode_header(path, head)
    if head[_FIELDS.size :] != _compute_checksum(head[: _FIELDS.size], payload):
        raise DamagedBlock(path)


def read_header(path: Path) -> BlockHeader:
    """Return a file's header. This checks the file's name and length, but not its checksum."""
    with path.open("rb") as file:
        header = _decode_header(path, file.read(HEADER_BYTES))
        if os.fstat(file.fileno()).st_size != HEADER_BYTES + header.payload_bytes:
            raise DamagedBlock(path)
    return header


def is_valid(path: Path) -> bool:
    """Read a whole block file, and return whether it exists and is undamaged."""
    try:
        read_payload(path, [memoryview(bytearray(read_header(path).payload_bytes))])
    except (DamagedBlock, OSError):
        return False
    return True


def _decode_header(path: Path, head: bytes | bytearray) -> BlockHeader:
    if len(head) != HEADER_BYTES:
        raise DamagedBlock(path)
    magic, *fields = _FIELDS.unpack_from(head)
    header = BlockHeader(*fields)
    # An intact file under another block's name would pass the checksum, and give wrong output.
    if (magic, header.space.hex(), header.key.hex()) != (_MAGIC, path.parent.name, path.stem):
        raise DamagedBlock(path)
    return header


def _compute_checksum(fields: bytes | bytearray, payload: Sequence[memoryview]) -> bytes:
    # CPUs have instructions for SHA-256, and hashlib releases the GIL while it runs.
    checksum = hashlib.sha256(fields)
    for part in payload:
        checksum.update(part)
    return checksum.digest()
