"""The speed and capacity of a simulated worker, from options, a recording and defaults."""

import json
import sys
from pathlib import Path
from typing import Annotated

import msgspec

from dyn_cli.backends.sim.timing import DEFAULT_PREFILL_TOKENS_PER_S, DEFAULT_STEP_MS
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.trace import MeasuredRates, get_rates_path
from dyn_cli.launcher.console.plain import write_line

_Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Amount = Annotated[float, msgspec.Meta(ge=0)]


class WorkerRates(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`MeasuredRates`, with a value for every field."""

    prefill_tokens_per_s: _Amount = DEFAULT_PREFILL_TOKENS_PER_S
    step_ms: _Amount = DEFAULT_STEP_MS
    cache_tokens: _Count = 2**20
    max_num_seqs: _Count = 1024
    dp_size: _Count = 1
    startup_s: _Amount = 60


def resolve_rates(given: MeasuredRates, trace: Path) -> WorkerRates:
    """Return the `given` rates, completed from the file beside the trace if there is one."""
    rates, path = WorkerRates(), get_rates_path(trace)
    if path.is_file():
        try:
            rates = msgspec.convert(json.loads(path.read_bytes()), WorkerRates)
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. Fix or delete the file.") from error
        write_line(sys.stderr, f"Using the rates in {path}, except where an option gives one.")
    return msgspec.structs.replace(rates, **msgspec.to_builtins(given))
