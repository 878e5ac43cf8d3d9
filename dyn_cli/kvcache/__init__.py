"""KV cache management that works the same under every engine.

- `block_pool` is the paged prefix cache of the engines that dyn schedules itself.
- `events` turns an engine's KV events into the block hashes that the router indexes.
- `offload` keeps blocks in host memory after the engine has evicted them.
- `disk` keeps them in a directory, across restarts and for other workers.

A *tier* is one of the places where a block can be: the device, host memory or disk. A block's hash
covers the whole prefix that ends with it, and its *parent* is the block before it. A block is
useless without its parent, so every tier evicts a prefix from its end.
"""
