"""Count the chat templates whose replies dyn reads back exactly, with no parser named.

transformers renders random replies with each template that writes tool calls. dyn parses each reply
whole, one character at a time, and in random steps. Identical templates count once.
"""

from pathlib import Path
from random import Random

from benchmarks.support.console import build_parser
from benchmarks.support.template_replies import TemplateReader
from dyn_cli.core.errors import ConfigError

_REPLIES_PER_TEMPLATE = 40


def main(argv: list[str]) -> None:
    parser = build_parser("output-formats", __doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="directories of .jinja files")
    parser.add_argument(
        "--plain", action="store_true", help="leave quotation marks and line breaks out of strings"
    )
    arguments = parser.parse_args(argv)
    paths = (
        path for directory in arguments.directories for path in sorted(directory.glob("*.jinja"))
    )
    num_templates = num_read = 0
    for source, path in {path.read_text("utf-8"): path for path in paths}.items():
        try:
            reader = TemplateReader(source)
        except ConfigError:  # Some templates need another implementation of Jinja.
            continue
        if not reader.writes_calls:
            continue
        problem = reader.find_misread_reply(
            Random(0), _REPLIES_PER_TEMPLATE, is_hard=not arguments.plain
        )
        num_templates += 1
        num_read += problem is None
        if problem:
            print(f"{path.name} (parser: {reader.card.tool_parser}): {problem}\n")
    print(f"dyn reads back {num_read} of the {num_templates} templates that write tool calls.")
