"""Runs dyn and its peers in alternating rounds, and prints dyn's ratio to each peer."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from dyn_cli.processing.tokenizer.fast import adapt_for_fastokens
from tests.support.models import copy_model

Figures = dict[str, float]
"""One system's measurements in one round, by a label that ends with the unit."""
Run = tuple[str, Callable[[], Figures]]
"""A system's name, and a function that measures it. A system may have several runs."""


def compare(runs: Sequence[Run], num_rounds: int) -> None:
    """Print each figure's median for every system, and the median and range of its ratio."""
    rounds = []
    for number in range(num_rounds):
        systems: dict[str, Figures] = {name: {} for name, _ in runs}
        for name, measure in reversed(runs) if number % 2 else runs:
            systems[name] |= measure()
        rounds.append(systems)
    for label in rounds[0]["dyn"]:
        ours = [systems["dyn"][label] for systems in rounds]
        line = f"{label:46} dyn {statistics.median(ours):7.2f}"
        for peer, figures in rounds[0].items():
            if peer == "dyn" or label not in figures:
                continue
            theirs = [systems[peer][label] for systems in rounds]
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            line += f" | {peer} {statistics.median(theirs):7.2f}"
            line += f" {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line, flush=True)


def copy_model_for_fastokens(folder: Path, **changes: dict[str, object]) -> Path:
    """Copy the test model with the changes to tokenizer.json that dyn makes for its own fastokens.

    The Rust frontends cannot use fastokens on this tokenizer without them.
    """
    tokenizer = copy_model(folder, **changes) / "tokenizer.json"
    tokenizer.write_text(adapt_for_fastokens(tokenizer.read_bytes()))
    return folder
