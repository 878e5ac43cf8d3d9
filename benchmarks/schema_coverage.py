"""Prints how much of the JSON Schema Test Suite each grammar backend takes.

DYN_TEST_DATA=FOLDER .venv/bin/python -m scripts.schema_coverage
"""

import json

from dyn_cli.core.grammar import GRAMMAR_BACKENDS
from tests.support.data import data_file
from tests.support.grammars import Compiled, of_schema


def main() -> None:
    files = sorted(data_file("json-schema-suite").glob("*.json"))
    groups = [group for file in files for group in json.loads(file.read_bytes())]
    grammars = {
        name: [Compiled.if_accepted(name, of_schema(group["schema"])) for group in groups]
        for name in GRAMMAR_BACKENDS
    }
    grammars["auto"] = [a or b for a, b in zip(*grammars.values(), strict=True)]
    print("| | Schemas accepted | Their valid instances admitted | Their invalid ones admitted |")
    print("|---|---|---|---|")
    for name, compiled in grammars.items():
        admitted: dict[bool, list[bool]] = {True: [], False: []}
        for grammar, group in zip(compiled, groups, strict=True):
            for case in group["tests"] if grammar else ():
                text = json.dumps(case["data"], ensure_ascii=False)
                admitted[case["valid"]].append(grammar.admits(text))
        columns = ([grammar is not None for grammar in compiled], *admitted.values())
        shares = (f"{sum(c)} of {len(c)} ({sum(c) / len(c):.0%})" for c in columns)
        print(f"| `{name}` | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
