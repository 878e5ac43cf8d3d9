import json

import pytest
import yaml

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from tests.support.cli import invoke_dyn
from tests.support.engines import ROOT

ETCD = "--dyn-discovery etcd://a/prod"


def test_a_discovery_url_can_have_tls_a_user_and_several_endpoints():
    args = ["--dyn-discovery", "etcds://me@a:1,[::1],b.c/prod"]
    etcd = resolve_settings(args, {"DYN_ETCD_PASSWORD": "pw"}, "frontend").cluster.etcd
    assert etcd.endpoints == ["https://a:1", "https://[::1]:2379", "https://b.c:2379"]
    assert (etcd.name, etcd.user, etcd.password) == ("prod", "me", "pw")


@pytest.mark.parametrize(
    ("role", "args", "message"),
    [
        ("worker", "", "needs --dyn-discovery"),
        ("worker", "--dyn-discovery etcd://a", "needs --dyn-discovery"),
        ("worker", "--dyn-discovery etcd://me:pw@a/f", "^--dyn-discovery must not hold a password"),
        ("worker", f"{ETCD} --port 1", "It is for dyn serve or dyn frontend"),
        ("worker", f"{ETCD} --dyn-link-secret short", "16 characters"),
        ("worker", f"{ETCD} --dyn-link-advertise a:7000", "without a port"),
        ("frontend", "--dyn-discovery etcd://a:99999/f", "from 1 to 65535"),
        ("frontend", f"model {ETCD}", "--model has no meaning"),
        ("frontend", f"{ETCD} --max-model-len 1", "has no engine"),
        ("serve", ETCD, "It is for dyn frontend or dyn worker"),
        ("serve", "--dyn-link-port 1", "It is for --dyn-ray"),
        ("serve", "--dyn-ray local --backend sim", "of a running cluster"),
        ("serve", "--dyn-ray auto", "needs --backend"),
    ],
)
def test_invalid_cluster_settings_are_rejected(role, args, message):
    with pytest.raises(ConfigError, match=message):
        resolve_settings(args.split(), {}, role)


def test_the_kubernetes_manifests_commands_are_valid_and_print_no_secret():
    documents = yaml.safe_load_all((ROOT / "configs/kubernetes/dyn.yaml").read_text())
    pods = [d["spec"]["template"]["spec"] for d in documents if d["kind"] == "Deployment"]
    assert len(pods) == 2
    for pod in pods:
        (container,) = pod["containers"]
        env = {v["name"]: "hush" * 4 for v in container["env"] if "secretKeyRef" in v["valueFrom"]}
        shown = invoke_dyn(*container["args"], "--dry-run", "--json", env=env).stdout
        drain_s = json.loads(shown)["settings"]["dyn-drain-timeout"]["value"]
        assert pod["terminationGracePeriodSeconds"] > drain_s + 15
        assert "hush" not in shown
