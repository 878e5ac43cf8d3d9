"""The settings and counters of the KV cache's host and disk tiers, as processes exchange them."""

from msgspec import Struct
from msgspec.structs import replace

from dyn_cli.core.blocks import CacheEvent, CacheTier


class TierCapacity(Struct, frozen=True):
    """The size of a tier. `blocks` overrides `bytes` if it is set."""

    bytes: int = 0
    blocks: int = 0


class OffloadConfig(Struct, frozen=True, kw_only=True):
    """The KV offload settings of one worker, or of one of its data-parallel ranks."""

    scratch_dir: str
    host: TierCapacity
    disk: TierCapacity = TierCapacity()
    """The limit for the whole disk directory, which several workers may share."""
    disk_dir: str | None = None
    model: str = ""
    """The model's name, for `dyn cache` to show."""
    identity: dict[str, str] = {}
    """Everything that determines a block's bytes, apart from its tokens and the ranks' KV layouts.
    """
    is_shared: bool = False
    """Whether the host tier serves other workers, and pulls from theirs."""
    state_dir: str | None = None
    """The directory that remembers the weights' digests if there is no disk tier."""

    @property
    def digest_dir(self) -> str | None:
        """Where the weights' digests are cached, or None if no block leaves this worker."""
        return self.disk_dir or ((self.state_dir or self.scratch_dir) if self.is_shared else None)

    def divide_among(self, sharers: int) -> "OffloadConfig":
        """Return these settings with the host tier's bytes divided among `sharers`.

        A capacity in blocks stays as it is, because it already applies to each rank.
        """
        return replace(self, host=replace(self.host, bytes=self.host.bytes // sharers))

    def path(self, name: str) -> str:
        """Return the path of a socket or file that the processes of these tiers share."""
        return f"{self.scratch_dir}/tiers-{name}"


class TierStats(Struct, kw_only=True):
    """The totals of one tier. A load copies towards the engine, and a save into the tier."""

    capacity_blocks: int = 0
    loaded_blocks: int = 0
    loaded_bytes: int = 0
    load_seconds: float = 0
    saved_blocks: int = 0
    saved_bytes: int = 0
    save_seconds: float = 0
    dropped_blocks: int = 0
    errors: int = 0
    pulled_blocks: int = 0
    pulled_bytes: int = 0
    pull_seconds: float = 0
    failed_pulls: int = 0
    served_blocks: int = 0
    held_blocks: int = 0
    """The blocks that are pinned just now, for a pull or a handoff."""


class TierReport(Struct, frozen=True):
    """The new cache events and the current totals of one rank's tiers."""

    dp_rank: int
    events: list[CacheEvent]
    stats: dict[CacheTier, TierStats]
