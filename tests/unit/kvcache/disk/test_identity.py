"""The digest of a model's weights, which enters its space on disk."""

import os
import shutil

import pytest

from dyn_cli.kvcache.disk.identity import compute_weights_digest


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "model" / "model.safetensors"
    path.parent.mkdir()
    path.write_bytes(b"1" * 100)
    return path


def test_a_copy_with_another_readme_has_the_same_digest(weights, tmp_path):
    copy = shutil.copytree(weights.parent, tmp_path / "copy")
    (copy / "README.md").write_text("A copy.")
    digests = {compute_weights_digest(path, str(tmp_path)) for path in (weights.parent, copy, copy)}
    assert len(digests) == 1


def test_a_changed_byte_changes_the_digest_despite_equal_size_and_mtime(weights, tmp_path):
    before, status = compute_weights_digest(weights.parent, str(tmp_path)), weights.stat()
    while weights.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        weights.write_bytes(b"1" * 50 + b"2" + b"1" * 49)
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compute_weights_digest(weights.parent, str(tmp_path)) != before
