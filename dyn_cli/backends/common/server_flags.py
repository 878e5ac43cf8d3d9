"""Words that the adapters share, for sorting the flags of their engines' own servers."""

from dyn_cli.core.backend import Needless, Refused

NOT_YET = "Leave it out: dyn lacks that feature so far."
ONE_HOST = "Each worker runs a whole engine on this host; add workers with --dyn-workers."
NO_SUCH_ROUTE = "It belongs to a route that dyn does not serve."
OWN_GPUS = "dyn gives each worker its GPUs; choose them with --dyn-gpus."
OWN_EVENTS = "Leave it out: the engine has one event publisher, and dyn's router needs it."
NO_MIDDLEWARE = "dyn writes tokens straight to the socket, past any ASGI middleware. Use a proxy."
NO_DISAGGREGATION = "dyn cannot yet run prefill, decode or encoding on separate workers."


def assign_to_flags(rule: Needless | Refused, names: str) -> dict[str, Needless | Refused]:
    return dict.fromkeys(names.split(), rule)
