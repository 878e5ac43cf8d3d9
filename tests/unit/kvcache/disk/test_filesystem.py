"""Private directories and uncached writes."""

import errno
import fcntl
import os
import stat
from random import Random

import pytest

from dyn_cli.kvcache.disk.filesystem import WRITE_CHUNK_BYTES as CHUNK
from dyn_cli.kvcache.disk.filesystem import make_private, write_file


def reject_direct_io(descriptor, command, flags, real_fcntl=fcntl.fcntl):
    if flags & os.O_DIRECT:
        raise OSError(errno.EINVAL, "not on this file system")
    return real_fcntl(descriptor, command, flags)


@pytest.mark.parametrize("has_direct_io", [True, False])
@pytest.mark.parametrize(
    "sizes", [[], [0, 5], [112, 2**17], [CHUNK], [112, CHUNK - 112, 0, 2 * CHUNK + 1]], ids=str
)
def test_a_written_file_holds_exactly_its_parts(tmp_path, monkeypatch, sizes, has_direct_io):
    if not has_direct_io:
        monkeypatch.setattr(fcntl, "fcntl", reject_direct_io)
    parts = list(map(Random(0).randbytes, sizes))
    path = tmp_path / "file"
    path.write_bytes(b"older and longer")
    write_file(path, parts)
    assert path.read_bytes() == b"".join(parts)


def test_an_existing_directory_is_closed_to_other_users(tmp_path):
    tmp_path.chmod(0o755)
    make_private(tmp_path)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_a_symbolic_link_is_rejected_as_a_private_directory(tmp_path):
    link = tmp_path / "link"
    link.symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="is a symbolic link"):
        make_private(link)
