"""KV events, which tell the routers what each rank has cached.

An engine's own events pass through `translation`, and for hybrid models also through `checkpoints`.
The host and disk tiers send theirs through `publisher`. The worker forwards all of them to its
frontends, and keeps a `mirror` for frontends that connect later.
"""
