"""The files of a request trace, which `dyn serve` writes and `dyn replay` reads."""

from pathlib import Path

from msgspec import Struct

TRACE_BLOCK_SIZE = 512
"""The number of tokens that each hash id stands for, as in Mooncake's traces."""


class MeasuredRates(Struct, omit_defaults=True):
    """What the recording server measured of one worker. The fields are options of `dyn replay`."""

    prefill_tokens_per_s: float | None = None
    step_ms: float | None = None
    cache_tokens: int | None = None
    max_num_seqs: int | None = None
    dp_size: int | None = None
    startup_s: float | None = None


def get_rates_path(trace: Path) -> Path:
    return Path(f"{trace}.rates.json")
