"""`dyn bench`, for the benchmarks."""

import json
from typing import Any

from tests.support.server import run_dyn


def bench(url: str, flags: str) -> dict[str, Any]:
    result = run_dyn("bench", url, "--json", *flags.split())
    assert result.stdout, result.stderr
    return json.loads(result.stdout)
