"""Real etcd and real Ray, each in a network of its own, from which nothing else can be reached."""

import shutil

import pytest

from tests.support.network import isolated, need

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.usefixtures("model")]


def test_with_etcd():
    need(all(map(shutil.which, ("etcd", "ip", "nsenter"))), "etcd and iproute2")
    isolated("tests/cluster/with_etcd.py")


def test_on_ray():
    need(shutil.which("ip"), "iproute2")
    isolated("tests/cluster/on_ray.py")
