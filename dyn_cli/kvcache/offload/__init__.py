"""Offloads KV blocks from the engine's cache to host memory, and from there to disk.

The work is split as in a vLLM KV connector, into a scheduler side and a worker side:

    the engine's scheduler                        each tensor- or pipeline-parallel rank
    OffloadScheduler    --- TransferPlan --->     TransferWorker
      OffloadTiers      <-- TransferResult --       DeviceCache (TensorCache)
        HostTier, DiskTier
               \\______________ SharedHostBuffer ______________/

The `OffloadScheduler` makes every decision, and never touches the device. A `TransferWorker` only
copies, between its rank's part of the engine's cache and host memory that both sides have mapped.
To *save* a block is to copy it from the device to a host *slot*, and to *load* it is the reverse.
The scheduler's process alone reads and writes the disk, straight from those slots.

Each data-parallel rank has its own scheduler and host memory. `startup` puts them together. Read
`scheduler` first.
"""
