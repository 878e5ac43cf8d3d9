"""The messages between the launchers of a leader and of its followers."""

import asyncio
import math
import shlex
import socket

from msgspec import Struct

from dyn_cli import __version__
from dyn_cli.launcher.planning.pools import PoolPlan


class JoinEngine(Struct, frozen=True, tag=True):
    """A follower's first message, after the links' handshake."""

    rank: int
    settings: dict[str, str]
    """The result of `describe_shared_settings`."""
    model_files: dict[str, str]
    """The result of `fingerprint_model`."""


class JoinRejected(Struct, frozen=True, tag=True):
    """A leader's reason for not taking a follower."""

    reason: str
    is_final: bool
    """False if the rank is only taken for now."""


class StartEngine(Struct, frozen=True, tag=True):
    """The leader's command once all followers have joined."""

    port: int
    """The port at which the engine's processes meet."""


class FollowerFailed(Struct, frozen=True, tag=True):
    """A follower's last message, if its part of the engine has ended first."""

    cause: str


class LauncherStopping(Struct, frozen=True, tag=True):
    """Either side's notice that it was asked to stop. The engine drains before it ends."""


ToLeader = JoinEngine | FollowerFailed | LauncherStopping
ToFollower = JoinRejected | StartEngine | LauncherStopping


def describe_shared_settings(plan: PoolPlan) -> dict[str, str]:
    """Return the settings that all of an engine's hosts must have in common, by name."""
    return {
        "the release of dyn": __version__,
        "--backend": plan.backend.name,
        "--nnodes": str(plan.settings.nodes.count),
        "the role": plan.role,
        "the engine's flags": " ".join(sorted(shlex.join(flag.args) for flag in plan.flags)),
    }


def detect_lost_host(writer: asyncio.StreamWriter, timeout_s: float) -> None:
    """Have the kernel close the connection if the other host is silent for `timeout_s`."""
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for option, value in (
        (socket.TCP_KEEPIDLE, 1),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, min(math.ceil(timeout_s * 1000), 2**31 - 1)),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
