"""Copies KV blocks between the host tiers of different workers.

    worker process                the engine's scheduler process         a peer's
    BlockSharing -- HoldBlocks -> SharingService, SharedHostTier <----> SharedHostTier

A pull ends before its request enters the engine, which then finds the blocks in its own host tier.
So no adapter knows of pulls, and the scheduler's thread never waits for the network. Blocks are
named by their hashes, so a pull can come short but cannot bring another prompt's KV.
"""
