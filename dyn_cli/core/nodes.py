"""The settings of an engine that spans several hosts."""

from msgspec import Struct

RENDEZVOUS_PORTS = 16
"""The number of free ports from `EngineNode.leader_port` on. SGLang needs several."""


class EngineNode(Struct, frozen=True, kw_only=True):
    """One host's part in one start of such an engine. Rank 0 leads, and the others follow."""

    num_nodes: int
    rank: int
    leader_host: str
    """The address at which the engine's processes meet."""
    leader_port: int
    """The port at which they meet. It is new for each start."""
    own_host: str
    """The address at which the other hosts reach this one."""
