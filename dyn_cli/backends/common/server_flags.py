"""Shared parts of the adapters' `Backend.server_flags` tables."""

from dyn_cli.core.backend import Needless, Refused

# Reasons for rejecting a flag of an engine's own server, shared by the adapters' `server_flags`
# tables. The user reads each one after "dyn does not support --FLAG."
NOT_YET = "Leave it out: dyn lacks that feature so far."
ONE_HOST = "Each worker runs a whole engine on this host. Add workers with --dyn-workers."
NO_SUCH_ROUTE = "It configures an HTTP route that dyn does not serve."
OWN_GPUS = "dyn assigns GPUs to each worker. Choose them with --dyn-gpus."
OWN_EVENTS = "Leave it out: the engine has only one KV event publisher, and dyn's router needs it."
NO_MIDDLEWARE = (
    "dyn writes tokens straight to the socket, which bypasses ASGI middleware. Use a proxy."
)
NO_DISAGGREGATION = "dyn cannot yet run prefill, decode or encoding on separate workers."


def assign_to_flags(rule: Needless | Refused, names: str) -> dict[str, Needless | Refused]:
    """Return `server_flags` entries that give one rule to each of the space-separated `names`."""
    return dict.fromkeys(names.split(), rule)
