"""Rewrites the table of features in docs/backends.md from the backends' declarations."""

import re
import sys
from pathlib import Path

from dyn_cli.backends.registry import BUILT_IN, load_backend
from dyn_cli.core.features import FEATURES, Features

PAGE = Path(__file__).parents[2] / "docs/backends.md"
BEGIN, END = "<!-- scripts/docs/feature_table.py writes from here -->\n", "<!-- to here -->\n"


def cell(features: Features, name: str) -> str:
    word = "yes" if name in features.honoured else "inert" if name in features.inert else "no"
    return f"{word}\\*" if name in features.notes else word


def table() -> str:
    declared = {name: load_backend(name).features for name in BUILT_IN}
    rows = [["", *(f"`{name}`" for name in declared)], ["---"] * (len(declared) + 1)]
    rows += [[f"`{name}`", *(cell(f, name) for f in declared.values())] for name in FEATURES]
    rows += [[], ["\\* Backend", "Feature", "Note"], ["---"] * 3]
    rows += [
        [f"`{backend}`", f"`{name}`", note]
        for backend, features in declared.items()
        for name, note in features.notes.items()
    ]
    return BEGIN + "".join(f"| {' | '.join(row)} |\n" if row else "\n" for row in rows) + END


if __name__ == "__main__":
    if "--print" in sys.argv:
        print(table(), end="")
    else:
        generated = re.compile(f"{re.escape(BEGIN)}.*{re.escape(END)}", re.DOTALL)
        PAGE.write_text(generated.sub(lambda _: table(), PAGE.read_text()))
