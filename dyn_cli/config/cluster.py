"""The settings of a tree that reaches beyond one machine, and which command takes which."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dyn_cli.config.command_line import ORIGIN
from dyn_cli.config.options import DEFAULT_ALLOWED_ANYWHERE, OPTIONS, ROLE_OPTIONS
from dyn_cli.config.sources import EngineFlag, OptionValue
from dyn_cli.config.yaml_file import read_text
from dyn_cli.core.errors import ConfigError
from dyn_cli.ipc.transport import LinkSettings

ServerRole = Literal["serve", "frontend", "worker"]

_HOST = r"(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?"
_ETCD = re.compile(rf"etcd(s?)://(?:([\w.-]+)@)?({_HOST}(?:,{_HOST})*)/([\w.-]+)/?", re.ASCII)
_ETCD_PORT = 2379
_LEAST_SECRET = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class EtcdSettings:
    endpoints: Sequence[str]
    name: str
    user: str | None
    password: str | None
    cafile: str | None
    certfile: str | None
    keyfile: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterSettings:
    links: LinkSettings
    etcd: EtcdSettings | None
    ray: str | None
    placement_timeout_s: float


def build_cluster_settings(
    role: ServerRole, resolved: Mapping[str, OptionValue], typed_flags: Sequence[EngineFlag]
) -> ClusterSettings | None:
    """None for a tree on one machine. A file or variables may also serve the other roles."""
    value = {name: s.value for name, s in resolved.items() if name in ROLE_OPTIONS[role]}
    ray = value.get("dyn-ray")
    _check_typed(role, resolved, typed_flags, on_ray=bool(ray))
    if role == "serve" and not ray:
        return None
    if ray and resolved["backend"].value is None:
        raise ConfigError(
            "--dyn-ray needs --backend: the cluster's engines cannot be seen from here."
        )
    links = LinkSettings(
        secret=_secret(value),
        host=value.get("dyn-link-host", "127.0.0.1").strip("[]"),
        port=value.get("dyn-link-port", 0),
        advertised_host=value.get("dyn-link-advertise"),
        certfile=value.get("dyn-link-certfile"),
        keyfile=value.get("dyn-link-keyfile"),
        cafile=value.get("dyn-link-cafile"),
    )
    if ray and bool(links.certfile) != bool(links.cafile):
        raise ConfigError(
            "With --dyn-ray, TLS needs both --dyn-link-certfile and --dyn-link-cafile."
        )
    return ClusterSettings(
        links=links,
        etcd=None if ray else _etcd(role, resolved),
        ray=ray,
        placement_timeout_s=resolved["dyn-placement-timeout"].value,
    )


def _check_typed(
    role: ServerRole,
    resolved: Mapping[str, OptionValue],
    flags: Sequence[EngineFlag],
    *,
    on_ray: bool,
) -> None:
    typed = [name for name, setting in resolved.items() if setting.origin == ORIGIN]
    for name in typed:
        is_default = resolved[name].value == OPTIONS[name].default
        if name not in ROLE_OPTIONS[role] and not (is_default and name in DEFAULT_ALLOWED_ANYWHERE):
            takers = " or ".join(f"dyn {r}" for r, known in ROLE_OPTIONS.items() if name in known)
            raise ConfigError(f"--{name} has no meaning for dyn {role}. It is for {takers}.")
        if role == "serve" and not on_ray and name.startswith(("dyn-link-", "dyn-placement-")):
            raise ConfigError(f"--{name} has no meaning on one machine. It is for --dyn-ray.")
    if role == "frontend" and flags:
        raise ConfigError(
            f"{flags[0].args[0]} has no meaning for dyn frontend, which has no engine."
        )
    for name, wrong_roles in (("dyn-discovery", ["serve"]), ("dyn-ray", ["frontend", "worker"])):
        if resolved[name].value and role in wrong_roles:
            raise ConfigError(f"{resolved[name].origin}: dyn {role} cannot use {name}. Unset it.")


def _secret(value: Mapping[str, str | None]) -> str:
    secret, file = value["dyn-link-secret"], value["dyn-link-secret-file"]
    if secret and file:
        raise ConfigError("--dyn-link-secret and --dyn-link-secret-file are both set. Keep one.")
    if file:
        secret = read_text(file, "--dyn-link-secret-file").strip()
    if secret is not None and len(secret) < _LEAST_SECRET:
        raise ConfigError(
            f"The links' secret must have {_LEAST_SECRET} characters or more, since one that is "
            "overheard in use can be guessed at leisure. `openssl rand -hex 32` makes one."
        )
    return secret or ""


def _etcd(role: ServerRole, resolved: Mapping[str, OptionValue]) -> EtcdSettings:
    value = {
        name: resolved[f"dyn-etcd-{name}"].value
        for name in ("password", "cafile", "certfile", "keyfile")
    }
    if not (found := _ETCD.fullmatch(resolved["dyn-discovery"].value or "")):
        raise ConfigError(
            f"dyn {role} needs --dyn-discovery etcd://[USER@]HOST:PORT[,HOST:PORT...]/NAME, or "
            "etcds:// for TLS. A password goes into DYN_ETCD_PASSWORD."
        )
    tls, user, hosts, name = found.groups()
    if bool(user) != bool(value["password"]):
        raise ConfigError(
            "etcd needs both USER@ in --dyn-discovery and DYN_ETCD_PASSWORD, or neither."
        )
    if not tls and (value["cafile"] or value["certfile"]):
        raise ConfigError(
            "--dyn-etcd-cafile and --dyn-etcd-certfile need etcds:// in --dyn-discovery."
        )
    with_ports = (h if re.search(r":\d+$", h) else f"{h}:{_ETCD_PORT}" for h in hosts.split(","))
    endpoints = [f"http{tls}://{host}" for host in with_ports]
    if not all(0 < int(endpoint.rpartition(":")[2]) < 2**16 for endpoint in endpoints):
        raise ConfigError("--dyn-discovery: a port must be from 1 to 65535.")
    return EtcdSettings(endpoints=endpoints, name=name, user=user, **value)
