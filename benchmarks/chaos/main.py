"""Check that no stream fails or changes, whatever happens to the workers and their environment.

streams  10,000 streams on four `sim` workers through 200 faults of nine kinds
split    the same with two prefill workers besides, which get the faults too
resume   the time until all streams go on after three kills, and after a poison request
vllm     five streams on real vLLM, with grammars and tools, through three faults
sglang   the same on real SGLang

Each report is JSON. The exit status is 1 if one has any `problems`.
"""

import msgspec

from benchmarks.chaos.real_engines import run_on_engine
from benchmarks.chaos.resume import run_resume
from benchmarks.chaos.streams import run_chaos
from benchmarks.support.console import add_measurements_argument, build_parser
from dyn_cli.process.tuning import raise_open_file_limit
from tests.support.engines import SGLANG, VLLM


def main(argv: list[str]) -> int:
    parser = build_parser("chaos", __doc__)
    add_measurements_argument(parser, ["streams", "split", "resume", "vllm", "sglang"])
    for name, default, meaning in (
        ("requests", 10_000, "requests in each of the two runs of `streams`"),
        ("faults", 200, "faults during the second run"),
        ("workers", 4, "number of sim workers"),
        ("seed", 0, "seed for the requests and the faults"),
    ):
        parser.add_argument(
            f"--{name}", type=int, default=default, help=f"{meaning} (default: {default})"
        )
    options = vars(parser.parse_args(argv))
    runs = {
        "streams": lambda: [run_chaos(**options)],
        "split": lambda: [run_chaos(**options, prefill_workers=2)],
        "resume": lambda: map(run_resume, (32, 256, 1024)),
        "vllm": lambda: [run_on_engine(VLLM, 3)],
        "sglang": lambda: [run_on_engine(SGLANG, 3)],
    }
    raise_open_file_limit()
    has_problems = False
    for name in options.pop("measurements"):
        for report in runs[name]():
            print(msgspec.json.format(msgspec.json.encode(report)).decode(), flush=True)
            has_problems |= any(report.get("problems", {}).values())
    return int(has_problems)
