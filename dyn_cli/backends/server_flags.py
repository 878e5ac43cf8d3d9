"""Words that the adapters share, for sorting the flags of their engines' own servers."""

from dyn_cli.core.backend import Needless, Refused

NOT_YET = "Leave it out: dyn lacks that feature so far."
ONE_HOST = "Each worker runs a whole engine on this host; add workers with --dyn-workers."
USE_A_PROXY = "Put a proxy in front of dyn for that."
NO_SUCH_ROUTE = "It belongs to a route that dyn does not serve."
OWN_GPUS = "dyn gives each worker its GPUs; choose them with CUDA_VISIBLE_DEVICES."
OWN_JSON = "Leave it out: dyn writes the grammars, and limits the white space in JSON."
OWN_EVENTS = "Leave it out: dyn turns the events on for its own router."


def each(rule: Needless | Refused, names: str) -> dict[str, Needless | Refused]:
    return dict.fromkeys(names.split(), rule)
