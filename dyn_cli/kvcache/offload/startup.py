"""Sizes the tiers from what the ranks report, and puts a leader in charge of them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.sizes import format_size
from dyn_cli.kvcache.disk.tier import DiskTier
from dyn_cli.kvcache.events.publisher import TierEventPublisher
from dyn_cli.kvcache.offload.host_memory import SharedHostBuffer, read_available_memory
from dyn_cli.kvcache.offload.host_tier import HostTier
from dyn_cli.kvcache.offload.ranks import Ranks
from dyn_cli.kvcache.offload.scheduler import OffloadScheduler
from dyn_cli.kvcache.offload.tiers import Tiers


@contextmanager
def open_offload_scheduler(
    offload: OffloadConfig, *, block_size: int, rank_count: int = 1, dp_rank: int = 0
) -> Iterator[OffloadScheduler]:
    """Waits until `rank_count` movers have reported, and have their host memory."""
    with ExitStack() as stack:
        reporter = stack.enter_context(closing(TierEventPublisher(offload, dp_rank)))
        ranks = stack.enter_context(closing(Ranks(offload, dp_rank, rank_count)))
        bytes_by_rank = [report.block_bytes for report in ranks.reports]
        block_bytes = sum(bytes_by_rank)
        host = HostTier(_host_blocks(offload, block_bytes))
        reporter.count("host", capacity_blocks=host.capacity)
        slab = stack.enter_context(closing(SharedHostBuffer(host.capacity, bytes_by_rank)))
        disk = None
        if offload.disk_dir:
            layout = {"block_size": block_size, "ranks": [r.layout for r in ranks.reports]}
            disk = stack.enter_context(closing(DiskTier(offload, layout, block_bytes, reporter)))
        ranks.grant(slab, host.capacity, disk.capacity_blocks if disk else 0)
        leader = OffloadScheduler(
            Tiers(host, slab, disk, reporter), reporter, block_size, block_bytes
        )
        ranks.listen(leader.ended)
        reporter.start()
        yield leader


def _host_blocks(offload: OffloadConfig, block_bytes: int) -> int:
    if (needed := offload.host.blocks * block_bytes) > (free := read_available_memory()):
        raise ConfigError(
            f"--dyn-kv-host-blocks needs {format_size(needed)} for each rank, and only "
            f"{format_size(free)} of memory is available. Lower it."
        )
    if blocks := offload.host.blocks or offload.host.bytes // block_bytes:
        return blocks
    raise ConfigError(
        f"--dyn-kv-host-size leaves each rank {format_size(offload.host.bytes)}, and one "
        f"block takes {format_size(block_bytes)}. Raise it."
    )
