"""The launcher's checks of the KV offload settings against this machine."""

import errno
import os

import pytest

from dyn_cli.config.settings import KvOffloadSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import TierCapacity
from dyn_cli.kvcache.disk.store import DiskStore
from dyn_cli.launcher.planning.kv_offload import check_tiers


def list_warnings(directory, disk_bytes=2**20):
    tiers = KvOffloadSettings(TierCapacity(2**20), TierCapacity(disk_bytes), str(directory))
    return [message.text for message in check_tiers(tiers)]


def test_a_disk_with_enough_room_gives_no_warning(tmp_path):
    assert list_warnings(tmp_path) == []


def test_a_disk_that_is_smaller_than_the_tier_gives_a_warning(tmp_path):
    (warning,) = list_warnings(tmp_path, disk_bytes=2**60)
    assert "has room for only" in warning


def test_a_full_disk_gives_a_warning_because_its_blocks_can_still_be_loaded(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(DiskStore, "check_writable", fail)
    assert list_warnings(tmp_path) == [f"The disk that holds {tmp_path} is full."]


def test_offloading_is_rejected_on_other_systems_than_linux(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    with pytest.raises(ConfigError, match="only on Linux"):
        list_warnings(tmp_path)
