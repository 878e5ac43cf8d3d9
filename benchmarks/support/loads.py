"""`dyn bench`, for the benchmarks."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.support.servers import Running, cpu_s
from tests.support.server import run_dyn


def bench(url: str, flags: str) -> dict[str, Any]:
    result = run_dyn("bench", url, "--json", *flags.split())
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def write_prose(folder: Path) -> Path:
    """For `--text`. A few common words would flatter a tokenizer, which caches words."""
    (path := folder / "prose.txt").write_text(
        " ".join(w for t in topics.values() for w in t.split() if len(w) < 20)
    )
    return path


def words(tokens: int) -> int:
    """Of that prose, for about so many of the test model's tokens."""
    return round(tokens * 0.68)


def cost(running: Running, flags: str) -> tuple[float, float, dict[str, Any]]:
    """CPU seconds of the frontend and of the workers, and the run's counts."""
    before = cpu_s(running.frontends), cpu_s(running.workers)
    result = bench(running.url, f"--model m --warmup 0 {flags}")
    assert not result["failed"], result
    return cpu_s(running.frontends) - before[0], cpu_s(running.workers) - before[1], result
