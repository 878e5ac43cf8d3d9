"""`dyn frontend` and `dyn worker` on simulated hosts, with a real etcd."""

import itertools
import os
import shutil
import signal
import socket
from contextlib import ExitStack, aclosing

import pytest
import trustme

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.etcd.client import EtcdClient
from tests.support.etcd import run_etcd
from tests.support.load import under_load
from tests.support.network import BRIDGE_ADDRESS, create_bridge, require, simulate_host
from tests.support.server import Server, is_running, join_text, run_dyn, wait_until
from tests.support.tiers import complete_greedily, make_prompt, wait_for_tier_stat

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SECRET = {"DYN_LINK_SECRET": "sixteen or more characters"}
_host_numbers = itertools.count(2)


@pytest.fixture(scope="module", autouse=True)
def _bridge():
    require(all(map(shutil.which, ("etcd", "ip", "nsenter"))), "etcd and iproute2")
    create_bridge()


@pytest.fixture
def start(model):
    """Return a function that starts `dyn frontend` or `dyn worker` on a new host."""
    with ExitStack() as stack:

        def start(role, *flags, env=SECRET):
            host = stack.enter_context(simulate_host(next(_host_numbers)))
            defaults = ("--host", host.address)
            if role == "worker":
                defaults = (model, "--backend", "sim", "--served-model-name", "red", "--step-ms", 5)
                defaults += ("--dyn-link-host", "0.0.0.0")
            name = f"{role}-{host.address}"
            flags = (*defaults, "--dyn-name", name, "--dyn-stall-timeout", 3, *flags)
            server = stack.enter_context(Server(*flags, role=role, prefix=host.prefix, env=env))
            server.host, server.name = host, name
            return server.ready()

        yield start


def run_status(worker):
    return run_dyn("status", "--dyn-name", worker.name)


def wait_for_workers(frontends, count):
    for frontend in frontends:
        wait_until(lambda: frontend.states() == ["ready"] * count)  # noqa: B023


def test_no_request_is_lost_while_workers_come_and_go_and_etcd_restarts(start, tmp_path):
    url, data = f"http://{BRIDGE_ADDRESS}:2379", tmp_path / "etcd"
    discovery = (
        "--dyn-discovery",
        f"etcd://{BRIDGE_ADDRESS}:1,{BRIDGE_ADDRESS}:2379/test",
    )  # the first never responds
    with ExitStack() as etcd, ExitStack() as load:
        first, leaving = (
            start("frontend", *discovery),
            start("worker", *discovery),
        )  # both before etcd
        assert first.health() == 503
        assert "has no workers of its own" in run_dyn("scale", 2, "--dyn-name", first.name).stderr
        assert ": waiting at etcd" in run_status(leaving).stdout
        gateway = etcd.enter_context(run_etcd(data, url))
        killed, cut_off = start("worker", *discovery), start("worker", *discovery)
        frontends = [first, start("frontend", *discovery)]
        wait_for_workers(frontends, 3)
        for frontend in frontends:
            load.enter_context(under_load(frontend))

        wait_until(lambda: run_status(leaving).returncode == 0)
        assert "0 restarts" in run_status(leaving).stdout
        assert leaving.stop() == 0
        wait_for_workers(frontends, 2)
        start("worker", *discovery)
        wait_for_workers(frontends, 3)

        os.kill(killed.process.pid, signal.SIGKILL)
        cut_off.host.disconnect()
        wait_for_workers(frontends, 1)
        cut_off.host.connect()
        wait_for_workers(frontends, 2)

        before = [worker["id"] for worker in first.workers()]
        for lease in gateway.post("/lease/leases", json={}).json()["leases"]:
            gateway.post("/lease/revoke", json=lease)  # as if the leases had expired in an outage
        etcd.close()
        first.wait_for_log("etcd is reachable again")
        wait_until(lambda: first.log.count("keep serving while dyn retries") >= 2)
        served = first.total("requests")
        wait_until(lambda: first.total("requests") > served + 8)
        etcd.enter_context(run_etcd(data, url))
        start("worker", *discovery)
        wait_for_workers(frontends, 3)
        assert [worker["id"] for worker in first.workers()][:2] == before
        load.close()

        prompt = list(range(100, 400))
        holder = first.complete(prompt, max_tokens=1).headers["x-dyn-worker"]
        late = start("frontend", *discovery)
        wait_for_workers([late], 3)
        headers = late.complete(prompt, max_tokens=1).headers
        assert (headers["x-dyn-worker"], headers["x-dyn-expected-cached-tokens"]) == (holder, "288")
        assert sum(frontend.model()["moves"]["crash"] for frontend in frontends)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """The flags and environment for an etcd with TLS and a password, and for links with TLS."""
    directory, authority = tmp_path_factory.mktemp("secure"), trustme.CA()
    ca, pem = directory / "ca.pem", directory / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert(BRIDGE_ADDRESS).private_key_and_cert_chain_pem.write_to_path(pem)
    url = f"https://{BRIDGE_ADDRESS}:2380"
    with run_etcd(directory / "etcd", url, "--cert-file", pem, "--key-file", pem) as etcd:
        etcd.post("/auth/user/add", json={"name": "root", "password": "pw"}).raise_for_status()
        etcd.post("/auth/role/add", json={"name": "root"}).raise_for_status()
        etcd.post("/auth/user/grant", json={"user": "root", "role": "root"}).raise_for_status()
        etcd.post("/auth/enable", json={}).raise_for_status()
        yield ca, pem


@pytest.fixture
def start_secure(start, secure, request):
    """Like `start`, with TLS everywhere, and with a cluster name that no other test uses."""
    ca, pem = secure
    discovery = f"etcds://root@{BRIDGE_ADDRESS}:2380/{request.node.name}"
    link_flags = {"worker": ("--dyn-link-certfile", pem), "frontend": ("--dyn-link-cafile", ca)}

    def start_secure(role, **env):
        flags = ("--dyn-discovery", discovery, "--dyn-etcd-cafile", ca, *link_flags[role])
        return start(role, *flags, env=SECRET | {"DYN_ETCD_PASSWORD": "pw"} | env)

    return start_secure


def test_a_wrong_etcd_password_is_reported(start_secure):
    start_secure("frontend", DYN_ETCD_PASSWORD="no").wait_for_log("authentication failed")


def test_a_frontend_with_the_wrong_link_secret_gets_no_worker(start_secure):
    start_secure("worker")
    frontend = start_secure("frontend", DYN_LINK_SECRET="x" * 16)
    frontend.wait_for_log("the secrets differ")
    assert frontend.health() == 503


def test_a_stream_over_tls_waits_for_the_last_workers_successor(start_secure):
    worker, frontend = start_secure("worker"), start_secure("frontend")
    wait_for_workers([frontend], 1)
    with frontend.stream(ignore_eos=True, max_tokens=400) as events:
        worker.process.kill()
        wait_until(lambda: frontend.states() == ["dead"])
        start_secure("worker")
        assert len(join_text(events).split()) == 400
    wait_for_workers([frontend], 1)


def test_a_silent_worker_and_a_reused_address_do_not_confuse_a_frontend(model, tmp_path):
    discovery = ("--dyn-discovery", f"etcd://{BRIDGE_ADDRESS}:2382/test")
    with ExitStack() as stack:

        def worker(name, *flags):
            defaults = (model, "--backend", "sim", "--served-model-name", name, *discovery, *flags)
            return stack.enter_context(Server(*defaults, role="worker")).ready()

        stack.enter_context(run_etcd(tmp_path / "etcd", f"http://{BRIDGE_ADDRESS}:2382"))
        stack.enter_context(socket.create_server(("127.0.0.2", 7100)))
        worker("far", "--dyn-link-port", 7100, "--dyn-link-advertise", "127.0.0.2")
        frontend = stack.enter_context(Server(*discovery, "--dyn-wait-timeout", 1, role="frontend"))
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
        ["--dyn-discovery", f"etcd://{BRIDGE_ADDRESS}:2381/test"], {}, "worker"
    ).cluster.etcd
    with run_etcd(tmp_path / "etcd", f"http://{BRIDGE_ADDRESS}:2381") as gateway:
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


def test_workers_join_with_a_role_and_pull_over_tcp(start, tmp_path):
    discovery = ("--dyn-discovery", f"etcd://{BRIDGE_ADDRESS}:2381/split")
    with run_etcd(tmp_path / "etcd", f"http://{BRIDGE_ADDRESS}:2381"):
        frontend = start("frontend", *discovery)
        start("worker", *discovery, "--dyn-role", "decode")
        start("worker", *discovery, "--dyn-role", "prefill", "--block-size", 32)
        frontend.wait_for_log("No decode worker can use")
        expected = complete_greedily(frontend, make_prompt(0, 1001))
        assert frontend.model()["splits"]["absent"] == 1

        start("worker", *discovery, "--dyn-role", "prefill")
        wait_for_workers([frontend], 3)
        assert complete_greedily(frontend, make_prompt(0, 1001), cache_salt="new") == expected
        wait_for_tier_stat(frontend, "host", "pulled_blocks", 62)
