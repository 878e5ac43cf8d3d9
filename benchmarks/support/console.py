"""A benchmark's command line, and the format of the figures that it prints."""

import argparse
import statistics
from collections.abc import Collection, Sequence

ROUNDS = 5
"""The number of samples behind a median, unless a benchmark sets its own."""
MIB = 2**20


def build_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"python -m benchmarks {name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_rounds_argument(parser: argparse.ArgumentParser, default: int = ROUNDS) -> None:
    parser.add_argument(
        "--rounds", type=int, default=default, help="runs behind each median (default: %(default)s)"
    )


def add_measurements_argument(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    """Add the positional argument `measurements`, which is any of `names` and by default all."""

    # Before Python 3.12, argparse cannot combine `choices` with `nargs="*"`.
    def check_name(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of: {', '.join(names)}")
        return name

    parser.add_argument(
        "measurements",
        nargs="*",
        type=check_name,
        default=list(names),
        help=f"any of: {', '.join(names)} (default: all)",
    )


def print_median(label: str, samples: Sequence[float], unit: str) -> None:
    """Print the median of the samples, followed by their range."""
    spread = f"{min(samples):.2f} to {max(samples):.2f}"
    print(f"{label:68} {statistics.median(samples):8.2f} {unit:9} ({spread})", flush=True)
