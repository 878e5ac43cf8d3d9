"""Runs a real etcd."""

import subprocess
from contextlib import contextmanager

import httpx

from tests.support.server import free_port, wait_until


@contextmanager
def run_etcd(data_dir, url, *flags, verify=False):
    """Run etcd during the block, and yield an HTTP client for its JSON gateway."""
    peer = f"http://127.0.0.1:{free_port()}"
    defaults = ("--data-dir", data_dir, "--listen-client-urls", url, "--advertise-client-urls", url)
    command = ["etcd", *map(str, defaults), "--listen-peer-urls", peer, *map(str, flags)]
    quiet = subprocess.DEVNULL
    with (
        subprocess.Popen(command, stdout=quiet, stderr=quiet) as process,
        httpx.Client(base_url=f"{url}/v3", verify=verify, trust_env=False) as http,
    ):

        def is_up():
            assert process.poll() is None
            try:
                return http.post("/lease/leases", json={}).is_success
            except httpx.TransportError:
                return False

        try:
            wait_until(is_up)
            yield http
        finally:
            process.kill()
