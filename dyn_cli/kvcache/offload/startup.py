"""Builds an `OffloadScheduler` with its tiers.

Only the ranks know how many bytes a block takes, so the tiers are sized after they have reported.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.sizes import format_size
from dyn_cli.kvcache.disk.tier import DiskTier
from dyn_cli.kvcache.events.publisher import TierEventPublisher
from dyn_cli.kvcache.offload.host_memory import SharedHostBuffer
from dyn_cli.kvcache.offload.host_tier import HostTier
from dyn_cli.kvcache.offload.ranks import RankConnections
from dyn_cli.kvcache.offload.scheduler import OffloadScheduler
from dyn_cli.kvcache.offload.tiers import OffloadTiers
from dyn_cli.kvcache.sharing.service import SharingService
from dyn_cli.process.limits import read_available_memory


@contextmanager
def open_offload_scheduler(
    config: OffloadConfig, *, block_size: int, rank_count: int = 1, dp_rank: int = 0
) -> Iterator[OffloadScheduler]:
    """Yield the scheduler of one data-parallel rank, and close its tiers on exit.

    This blocks until the `TransferWorker` of each of its `rank_count` tensor- or pipeline-parallel
    ranks exists and has mapped its host memory. Raise `ConfigError` if a tier's size cannot work.
    """
    with ExitStack() as stack:
        publisher = stack.enter_context(closing(TierEventPublisher(config, dp_rank)))
        ranks = stack.enter_context(closing(RankConnections(config, dp_rank, rank_count)))
        block_bytes_by_rank = [rank.block_bytes for rank in ranks.layouts]
        block_bytes = sum(block_bytes_by_rank)

        host_blocks = _count_host_blocks(config, block_bytes)
        publisher.add_stats("host", capacity_blocks=host_blocks)
        buffer = stack.enter_context(closing(SharedHostBuffer(host_blocks, block_bytes_by_rank)))
        # These keys and values enter the space on disk, so they must not change.
        layout = {"block_size": block_size, "ranks": [rank.layout for rank in ranks.layouts]}
        disk = None
        if config.disk_dir:
            disk = stack.enter_context(closing(DiskTier(config, layout, block_bytes, publisher)))
        ranks.share_host_memory(buffer, host_blocks, disk.capacity_blocks if disk else 0)

        tiers = OffloadTiers(HostTier(host_blocks), buffer, disk, publisher)
        scheduler = OffloadScheduler(tiers, publisher, block_size, block_bytes)
        if config.is_shared:
            sharing = SharingService(config, dp_rank, layout, tiers, publisher)
            stack.enter_context(closing(sharing))
        ranks.start_receiving(scheduler.complete_transfer)
        publisher.start()
        yield scheduler


def _count_host_blocks(config: OffloadConfig, block_bytes: int) -> int:
    # The launcher has checked a size in bytes, but could not know what a number of blocks takes.
    needed_bytes, available_bytes = config.host.blocks * block_bytes, read_available_memory()
    if needed_bytes > available_bytes:
        raise ConfigError(
            f"--dyn-kv-host-blocks needs {format_size(needed_bytes)} for each data-parallel rank, "
            f"but only {format_size(available_bytes)} of memory is available. Lower it."
        )
    host_blocks = config.host.blocks or config.host.bytes // block_bytes
    if not host_blocks:
        raise ConfigError(
            "--dyn-kv-host-size is too small: each data-parallel rank gets "
            f"{format_size(config.host.bytes)}, but one block takes {format_size(block_bytes)}. "
            "Raise it."
        )
    return host_blocks
