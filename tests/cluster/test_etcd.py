"""Frontends and workers on hosts of their own. `test_fleets.py` runs this."""

import itertools
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, aclosing, contextmanager

import httpx
import pytest
import trustme

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.etcd.client import EtcdClient
from tests.support.load import under_load
from tests.support.network import HUB, host, make_bridge
from tests.support.server import Server, free_port, is_running, run_dyn, text_of, wait_until

SECRET = {"DYN_LINK_SECRET": "sixteen or more characters"}
_numbers = itertools.count(2)


@pytest.fixture(scope="module", autouse=True)
def _bridge():
    make_bridge()


@contextmanager
def etcd_server(folder, url, *flags, verify=False):
    peer = f"http://127.0.0.1:{free_port()}"
    own = ("--data-dir", folder, "--listen-client-urls", url, "--advertise-client-urls", url)
    command = ["etcd", *map(str, own), "--listen-peer-urls", peer, *map(str, flags)]
    quiet = subprocess.DEVNULL
    with (
        subprocess.Popen(command, stdout=quiet, stderr=quiet) as process,
        httpx.Client(base_url=f"{url}/v3", verify=verify, trust_env=False) as http,
    ):

        def answers():
            assert process.poll() is None
            try:
                return http.post("/lease/leases", json={}).is_success
            except httpx.TransportError:
                return False

        try:
            wait_until(answers)
            yield http
        finally:
            process.kill()


@pytest.fixture
def start(model):
    """A role on a new host, which is also its `host`."""
    with ExitStack() as stack:

        def start(role, *flags, env=SECRET):
            place = stack.enter_context(host(next(_numbers)))
            own = ("--host", place.address)
            if role == "worker":
                own = (model, "--backend", "sim", "--served-model-name", "red", "--step-ms", 5)
                own += ("--dyn-link-host", "0.0.0.0")
            name = f"{role}-{place.address}"
            flags = (*own, "--dyn-name", name, "--dyn-stall-timeout", 3, *flags)
            server = stack.enter_context(Server(*flags, role=role, prefix=place.prefix, env=env))
            server.host, server.name = place, name
            return server.ready()

        yield start


def status_of(worker):
    return run_dyn("status", "--dyn-name", worker.name)


def wait_for_workers(frontends, count):
    for frontend in frontends:
        wait_until(lambda: frontend.states() == ["ready"] * count)  # noqa: B023


def test_a_fleet_loses_no_request(start, tmp_path):
    url, data = f"http://{HUB}:2379", tmp_path / "etcd"
    found = ("--dyn-discovery", f"etcd://{HUB}:1,{HUB}:2379/test")  # the first never answers
    with ExitStack() as etcd, ExitStack() as load:
        first, leaver = start("frontend", *found), start("worker", *found)  # both before etcd
        assert first.health() == 503
        assert ": waiting at etcd" in status_of(leaver).stdout
        gateway = etcd.enter_context(etcd_server(data, url))
        killed, cut_off = start("worker", *found), start("worker", *found)
        frontends = [first, start("frontend", *found)]
        wait_for_workers(frontends, 3)
        for frontend in frontends:
            load.enter_context(under_load(frontend))

        wait_until(lambda: status_of(leaver).returncode == 0)
        assert "0 restarts" in status_of(leaver).stdout
        assert leaver.stop() == 0
        wait_for_workers(frontends, 2)
        start("worker", *found)
        wait_for_workers(frontends, 3)

        os.kill(killed.process.pid, signal.SIGKILL)
        cut_off.host.plug(connected=False)
        wait_for_workers(frontends, 1)
        cut_off.host.plug(connected=True)
        wait_for_workers(frontends, 2)

        before = [worker["id"] for worker in first.workers()]
        for lease in gateway.post("/lease/leases", json={}).json()["leases"]:
            gateway.post("/lease/revoke", json=lease)  # as after an outage that they outlasted
        etcd.close()
        first.wait_for_log("etcd answers again")
        wait_until(lambda: first.log.count("Links stay up") >= 2)
        served = first.total("requests")
        wait_until(lambda: first.total("requests") > served + 8)
        etcd.enter_context(etcd_server(data, url))
        start("worker", *found)
        wait_for_workers(frontends, 3)
        assert [worker["id"] for worker in first.workers()][:2] == before
        load.close()

        prompt = list(range(100, 400))
        holder = first.complete(prompt, max_tokens=1).headers["x-dyn-worker"]
        wait_for_workers([late := start("frontend", *found)], 3)
        headers = late.complete(prompt, max_tokens=1).headers
        assert (headers["x-dyn-worker"], headers["x-dyn-expected-cached-tokens"]) == (holder, "288")
        assert sum(frontend.model()["moves"]["crash"] for frontend in frontends)


def test_tls_a_password_a_wrong_secret_and_the_last_workers_successor(start, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    certificate = authority.issue_cert(HUB).private_key_and_cert_chain_pem
    certificate.write_to_path(pem := tmp_path / "server.pem")
    with etcd_server(
        tmp_path / "etcd", f"https://{HUB}:2380", "--cert-file", pem, "--key-file", pem
    ) as etcd:
        etcd.post("/auth/user/add", json={"name": "root", "password": "pw"}).raise_for_status()
        etcd.post("/auth/role/add", json={"name": "root"}).raise_for_status()
        etcd.post("/auth/user/grant", json={"user": "root", "role": "root"}).raise_for_status()
        etcd.post("/auth/enable", json={}).raise_for_status()
        found = ("--dyn-discovery", f"etcds://root@{HUB}:2380/test", "--dyn-etcd-cafile", ca)
        env = SECRET | {"DYN_ETCD_PASSWORD": "pw"}
        as_worker, as_frontend = ("--dyn-link-certfile", pem), ("--dyn-link-cafile", ca)

        worker = start("worker", *found, *as_worker, env=env)
        stranger = start("frontend", *found, *as_frontend, env=env | {"DYN_LINK_SECRET": "x" * 16})
        stranger.wait_for_log("the secrets differ")
        start("frontend", *found, env=env | {"DYN_ETCD_PASSWORD": "no"}).wait_for_log(
            "authentication failed"
        )

        wait_for_workers([frontend := start("frontend", *found, *as_frontend, env=env)], 1)
        with frontend.stream(ignore_eos=True, max_tokens=400) as events:
            worker.process.kill()
            wait_until(lambda: frontend.states() == ["dead"])
            start("worker", *found, *as_worker, env=env)
            assert len(text_of(events).split()) == 400
        wait_for_workers([frontend], 1)
        assert stranger.health() == 503


def test_another_model_at_a_dead_workers_address_and_a_worker_that_is_silent(model, tmp_path):
    found = ("--dyn-discovery", f"etcd://{HUB}:2382/test")
    with ExitStack() as stack:

        def worker(name, *flags):
            own = (model, "--backend", "sim", "--served-model-name", name, *found, *flags)
            return stack.enter_context(Server(*own, role="worker")).ready()

        stack.enter_context(etcd_server(tmp_path / "etcd", f"http://{HUB}:2382"))
        stack.enter_context(socket.create_server(("127.0.0.2", 7100)))
        worker("far", "--dyn-link-port", 7100, "--dyn-link-advertise", "127.0.0.2")
        frontend = stack.enter_context(Server(*found, "--dyn-wait-timeout", 1, role="frontend"))
        red = worker("red", "--dyn-link-port", 7000)
        wait_for_workers([frontend.ready()], 1)

        processes = red.descendants()
        red.process.kill()
        wait_until(lambda: not any(map(is_running, processes)))
        worker("blue", "--dyn-link-port", 7000)
        wait_until(lambda: frontend.chat(model="red").status_code == 404)
        assert frontend.chat(max_tokens=1).json()["model"] == "blue"
        assert [w["model"] for w in frontend.workers()] == ["blue"]


async def test_a_watch_ends_at_a_compaction_and_an_expired_lease_is_noticed(tmp_path):
    settings = resolve_settings(
        ["--dyn-discovery", f"etcd://{HUB}:2381/test"], {}, "worker"
    ).fleet.etcd
    with etcd_server(tmp_path / "etcd", f"http://{HUB}:2381") as gateway:
        async with aclosing(EtcdClient(settings)) as etcd:
            lease = await etcd.grant(60)
            for value in (b"1", b"2", b"3"):
                await etcd.put("key", value, lease)
            entries, revision = await etcd.list()
            assert (entries, await etcd.renew(lease)) == ({"key": b"3"}, True)
            gateway.post("/kv/compaction", json={"revision": revision}).raise_for_status()
            assert [changes async for changes in etcd.watch(1)] == []
            await etcd.revoke(lease)
            async with aclosing(etcd.watch(revision)) as watch:
                assert (await anext(watch), await etcd.renew(lease)) == ({"key": None}, False)
