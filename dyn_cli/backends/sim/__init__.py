"""An engine without weights, for users' CI and for measuring dyn itself."""

from collections.abc import Sequence

from dyn_cli.backends import transformers_processing
from dyn_cli.backends.sim.arguments import parse
from dyn_cli.core.backend import Backend, EngineLaunch, Probe
from dyn_cli.core.engine import Engine


def _probe(args: Sequence[str], visible_gpus: int) -> Probe:
    parse(args)
    return Probe(weights=())


def _start(launch: EngineLaunch) -> Engine:
    from dyn_cli.backends.sim.model import start

    return start(launch)


BACKEND = Backend(
    name="sim",
    probe=_probe,
    start=_start,
    preprocessor=transformers_processing.preprocessor,
    postprocessor=transformers_processing.postprocessor,
    processors_require=transformers_processing.REQUIRES,
    aliases={"dp": "data-parallel-size"},
)
