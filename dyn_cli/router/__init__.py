"""The KV-cache-aware router, which decides where each prompt runs.

A *target* is one data-parallel rank of one worker. Routing a prompt takes three steps:

1. **Filter.** The frontend's `filter_targets` keeps the targets that are ready, hold the request's
   LoRA adapter, and match the worker or rank that the request pins.
2. **Score.** `indexer` finds how much of the prompt each target has cached, and a cost function in
   `policy` weighs the remaining prefill against the target's load.
3. **Pick.** The lowest cost wins.

If the winner is a decode worker, `split` decides whether a prefill worker computes the prompt.

Start reading at `KvRouter.choose` in `router`. The package does no I/O and reads no clock, so
`dyn replay` and the tests drive exactly the code that a frontend runs. docs/design/routing.md
explains the design to users.
"""
