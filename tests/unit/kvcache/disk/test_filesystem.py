import errno
import fcntl
import os
from random import Random

import pytest

from dyn_cli.kvcache.disk.writing import CHUNK_BYTES, write


def refusing_direct(call):
    def refuse(descriptor, command, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "not on this file system")
        return call(descriptor, command, flags)

    return refuse


@pytest.mark.parametrize("has_direct", [True, False])
@pytest.mark.parametrize(
    "sizes",
    [[], [0, 5], [112, 2**17], [CHUNK_BYTES], [112, CHUNK_BYTES - 112, 0, 2 * CHUNK_BYTES + 1]],
    ids=str,
)
def test_a_file_is_its_parts_and_no_more(tmp_path, monkeypatch, sizes, has_direct):
    if not has_direct:
        monkeypatch.setattr(fcntl, "fcntl", refusing_direct(fcntl.fcntl))
    parts = list(map(Random(0).randbytes, sizes))
    (path := tmp_path / "file").write_bytes(b"older and longer")
    write(path, parts)
    assert path.read_bytes() == b"".join(parts)
