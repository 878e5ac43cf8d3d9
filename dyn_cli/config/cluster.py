"""The settings of a server that spans several machines, through Ray or through etcd."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from dyn_cli.config.options import OPTIONS, list_options
from dyn_cli.config.sources import COMMAND_LINE_ORIGIN, EngineFlag, OptionValue, read_text_file
from dyn_cli.core.errors import ConfigError
from dyn_cli.ipc.transport import LinkSettings

ServerRole = Literal["serve", "frontend", "worker"]
"""The command that started a launcher: `dyn serve` runs both frontends and workers."""

_HOST = r"(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?"
_ETCD_URL = re.compile(rf"etcd(s?)://(?:([\w.-]+)@)?({_HOST}(?:,{_HOST})*)/([\w.-]+)/?", re.ASCII)
_DEFAULT_ETCD_PORT = 2379
_MIN_SECRET_LENGTH = 16
# Launch lines often spell out an engine's defaults. These differ from dyn's.
_ENGINE_DEFAULTS = {"sse-keep-alive-interval": 0}


@dataclass(frozen=True, slots=True, kw_only=True)
class EtcdSettings:
    """The addresses and credentials of the etcd cluster of `--dyn-discovery`."""

    endpoints: Sequence[str]
    """The `http://` or `https://` URL of each etcd member."""
    name: str
    """The last part of the discovery URL. Frontends see the workers that use the same name."""
    user: str | None
    password: str | None
    cafile: str | None
    certfile: str | None
    keyfile: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterSettings:
    """The settings of a server that spans several machines. Either `etcd` or `ray` is set."""

    links: LinkSettings
    etcd: EtcdSettings | None
    ray: str | None
    """The address of the Ray cluster."""
    placement_timeout_s: float


def check_role(
    role: ServerRole, resolved: Mapping[str, OptionValue], engine_flags: Sequence[EngineFlag]
) -> None:
    """Reject the flags on the command line that the command of `role` does not accept.

    A config file or the environment may hold options of the other roles, so that all roles can
    share them. Only `dyn-discovery` and `dyn-ray` are rejected from every source, because ignoring
    them would start a different kind of server than the user asked for.
    """
    is_single_node = role == "serve" and not resolved["dyn-ray"].value
    for name, setting in resolved.items():
        if setting.origin != COMMAND_LINE_ORIGIN:
            continue
        option = OPTIONS[name]
        defaults = (option.default, _ENGINE_DEFAULTS.get(name, option.default))
        is_allowed_default = option.default_allowed_anywhere and setting.value in defaults
        if role not in option.commands and not is_allowed_default:
            commands = " or ".join(f"dyn {r}" for r in get_args(ServerRole) if r in option.commands)
            raise ConfigError(f"--{name} has no meaning for dyn {role}. It is for {commands}.")
        authenticates_nodes = name.startswith("dyn-link-secret") and resolved["nnodes"].value > 1
        if is_single_node and option.multi_node_only and not authenticates_nodes:
            raise ConfigError(f"--{name} has no meaning on one machine. It is for --dyn-ray.")
    if role == "frontend" and engine_flags:
        raise ConfigError(
            f"{engine_flags[0].args[0]} has no meaning for dyn frontend, which has no engine. "
            "Pass the engine's flags to dyn worker."
        )
    for name in ("dyn-discovery", "dyn-ray"):
        if resolved[name].value and role not in OPTIONS[name].commands:
            raise ConfigError(f"{resolved[name].origin}: dyn {role} cannot use {name}. Unset it.")


def build_cluster_settings(
    role: ServerRole, resolved: Mapping[str, OptionValue]
) -> ClusterSettings | None:
    """Return the multi-node settings, or None for a server on a single machine."""
    # The options of other roles, which a shared config file may set, keep their defaults.
    values = {name: option.default for name, option in OPTIONS.items()}
    values |= {option.name: resolved[option.name].value for option in list_options(role)}
    ray = values["dyn-ray"]
    if role == "serve" and not ray:
        return None
    if ray and values["backend"] is None:
        raise ConfigError(
            "--dyn-ray needs --backend, because dyn cannot detect which engines the cluster's "
            "nodes have."
        )
    links = LinkSettings(
        secret=read_link_secret(resolved),
        host=values["dyn-link-host"].strip("[]"),
        port=values["dyn-link-port"],
        advertised_host=values["dyn-link-advertise"],
        certfile=values["dyn-link-certfile"],
        keyfile=values["dyn-link-keyfile"],
        cafile=values["dyn-link-cafile"],
    )
    if ray and bool(links.certfile) != bool(links.cafile):
        raise ConfigError(
            "With --dyn-ray, TLS needs both --dyn-link-certfile and --dyn-link-cafile."
        )
    return ClusterSettings(
        links=links,
        etcd=None if ray else _build_etcd_settings(role, values),
        ray=ray,
        placement_timeout_s=resolved["dyn-placement-timeout"].value,
    )


def read_link_secret(resolved: Mapping[str, OptionValue]) -> str:
    """Return the secret that authenticates links, or "" if none is set."""
    secret, secret_file = resolved["dyn-link-secret"].value, resolved["dyn-link-secret-file"].value
    if secret and secret_file:
        raise ConfigError("--dyn-link-secret and --dyn-link-secret-file are both set. Keep one.")
    if secret_file:
        secret = read_text_file(secret_file, "--dyn-link-secret-file").strip()
    if secret is not None and len(secret) < _MIN_SECRET_LENGTH:
        raise ConfigError(
            f"The link secret must have {_MIN_SECRET_LENGTH} characters or more, because a short "
            "one can be brute-forced from a recorded handshake. Generate one with `openssl rand "
            "-hex 32`."
        )
    return secret or ""


def _build_etcd_settings(role: ServerRole, values: Mapping[str, str | None]) -> EtcdSettings:
    match = _ETCD_URL.fullmatch(values["dyn-discovery"] or "")
    if not match:
        raise ConfigError(
            f"dyn {role} needs --dyn-discovery etcd://[USER@]HOST:PORT[,HOST:PORT...]/NAME, or "
            "etcds:// for TLS. The user's password goes in DYN_ETCD_PASSWORD."
        )
    tls_suffix, user, hosts, name = match.groups()
    if bool(user) != bool(values["dyn-etcd-password"]):
        raise ConfigError(
            "etcd needs both USER@ in --dyn-discovery and DYN_ETCD_PASSWORD, or neither."
        )
    if not tls_suffix and (values["dyn-etcd-cafile"] or values["dyn-etcd-certfile"]):
        raise ConfigError(
            "--dyn-etcd-cafile and --dyn-etcd-certfile need etcds:// in --dyn-discovery."
        )
    return EtcdSettings(
        endpoints=[f"http{tls_suffix}://{_add_etcd_port(host)}" for host in hosts.split(",")],
        name=name,
        user=user,
        password=values["dyn-etcd-password"],
        cafile=values["dyn-etcd-cafile"],
        certfile=values["dyn-etcd-certfile"],
        keyfile=values["dyn-etcd-keyfile"],
    )


def _add_etcd_port(host: str) -> str:
    """Return `HOST:PORT`, with etcd's default port if `host` has none."""
    port = re.search(r":(\d+)$", host)
    if not port:
        return f"{host}:{_DEFAULT_ETCD_PORT}"
    if not 0 < int(port[1]) < 2**16:
        raise ConfigError("--dyn-discovery: a port must be from 1 to 65535.")
    return host
