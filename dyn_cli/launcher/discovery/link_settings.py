"""Completes and checks how a tree links to other hosts, before anything starts."""

import ipaddress
import secrets
import socket
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

import msgspec

from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.ipc.transport import bind, load_frontend_tls, load_worker_tls


def resolve_link_settings(settings: ServerSettings) -> ServerSettings:
    if (cluster := settings.cluster) is None:
        return settings
    links = cluster.links
    load_frontend_tls(links)
    if cluster.ray:  # whoever can talk to Ray can run anything there, so it may carry this
        links = msgspec.structs.replace(links, secret=links.secret or secrets.token_hex(32))
    elif cluster.etcd and settings.role == "worker":
        load_worker_tls(links)
        with bind(links) as trial:
            host, family = trial.getsockname()[0], trial.family
        if ipaddress.ip_address(host).is_unspecified and not links.advertised_host:
            own = _address_towards(cluster.etcd.endpoints[0], family)
            links = msgspec.structs.replace(links, advertised_host=own)
    return replace(settings, cluster=replace(cluster, links=links))


def _address_towards(endpoint: str, family: int) -> str:
    """Connecting a datagram socket sends nothing, and picks the route."""
    url = urlsplit(endpoint)
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((url.hostname, url.port))
        if not ipaddress.ip_address(own := probe.getsockname()[0]).is_loopback:
            return str(own)
    raise ConfigError(
        "dyn cannot tell this host's address by its route to etcd. Set --dyn-link-advertise."
    )
