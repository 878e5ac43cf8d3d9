"""What the processes tell each other about the KV cache's host and disk tiers."""

from msgspec import Struct
from msgspec.structs import replace

from dyn_cli.core.blocks import CacheEvent, CacheTier


class TierCapacity(Struct, frozen=True):
    """The size of a tier. A count of blocks overrides the bytes."""

    bytes: int = 0
    blocks: int = 0


class OffloadConfig(Struct, frozen=True, kw_only=True):
    """The tiers of one worker, or of one of its data-parallel ranks."""

    scratch_dir: str
    host: TierCapacity
    disk: TierCapacity = TierCapacity()
    """For the whole folder, whoever writes to it."""
    disk_dir: str | None = None
    model: str = ""
    """Its name, for `dyn cache` to show."""
    identity: dict[str, str] = {}
    """All that decides a block's bytes, apart from its tokens and the ranks' layouts."""

    def among(self, sharers: int) -> "OffloadConfig":
        """One share of the host's bytes. A count of blocks is each rank's already."""
        return replace(self, host=replace(self.host, bytes=self.host.bytes // sharers))

    def path(self, name: str) -> str:
        return f"{self.scratch_dir}/tiers-{name}"


class TierStats(Struct, kw_only=True):
    """Since the start. A load leaves the tier towards the engine, and a save enters it."""

    capacity_blocks: int = 0
    loaded_blocks: int = 0
    loaded_bytes: int = 0
    load_seconds: float = 0
    saved_blocks: int = 0
    saved_bytes: int = 0
    save_seconds: float = 0
    dropped_blocks: int = 0
    errors: int = 0


class TierReport(Struct, frozen=True):
    dp_rank: int
    events: list[CacheEvent]
    stats: dict[CacheTier, TierStats]
