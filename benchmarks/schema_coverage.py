"""Print how much of the JSON Schema Test Suite each grammar backend supports, as a Markdown table.

Set DYN_TEST_DATA to the directory of public test data, which docs/contributing.md describes.
"""

import json
import os

from benchmarks.support.console import build_parser
from dyn_cli.core.grammar import GRAMMAR_BACKENDS
from tests.support.data import data_file
from tests.support.grammars import CompiledGrammar, make_json_constraint


def format_share(results: list[bool]) -> str:
    return f"{sum(results)} of {len(results)} ({sum(results) / len(results):.0%})"


def main(argv: list[str]) -> None:
    parser = build_parser("schema-coverage", __doc__)
    parser.parse_args(argv)
    if not os.environ.get("DYN_TEST_DATA"):
        parser.error("set DYN_TEST_DATA to the directory of public test data")
    files = sorted(data_file("json-schema-suite").glob("*.json"))
    # A group is one schema, with instances that are valid under it and instances that are not.
    groups = [group for file in files for group in json.loads(file.read_bytes())]
    grammars_by_backend = {
        backend: [
            CompiledGrammar.if_accepted(backend, make_json_constraint(group["schema"]))
            for group in groups
        ]
        for backend in GRAMMAR_BACKENDS
    }
    pairs = zip(*grammars_by_backend.values(), strict=True)
    grammars_by_backend["auto"] = [preferred or fallback for preferred, fallback in pairs]
    print("| Backend | Schemas supported | Valid instances allowed | Invalid instances allowed |")
    print("|---|---|---|---|")
    for backend, grammars in grammars_by_backend.items():
        allowed_valid, allowed_invalid = [], []
        for grammar, group in zip(grammars, groups, strict=True):
            for case in group["tests"] if grammar else ():
                is_allowed = grammar.admits(json.dumps(case["data"], ensure_ascii=False))
                (allowed_valid if case["valid"] else allowed_invalid).append(is_allowed)
        supported = [grammar is not None for grammar in grammars]
        shares = map(format_share, (supported, allowed_valid, allowed_invalid))
        print(f"| `{backend}` | {' | '.join(shares)} |")
