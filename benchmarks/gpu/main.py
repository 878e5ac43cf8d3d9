"""Check dyn with vLLM on this machine's GPU, then compare its speed with that of `vllm serve`.

Flags after `--` go to every engine. The exit status is 1 if a check fails or a target is missed.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from benchmarks.gpu.checks import CHECKS
from benchmarks.gpu.comparisons import (
    BenchmarkModel,
    ComparisonSettings,
    compare_throughput,
    compare_tiers,
)
from benchmarks.gpu.servers import CheckFailed, ServerStarter
from benchmarks.support.console import build_parser
from dyn_cli.config.options import DEFAULT_MODEL

COMPARISONS = {"throughput": compare_throughput, "tier-speed": compare_tiers}
LLAMA_3_8B_LAYERS = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}


def parse_arguments(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return this command's arguments, and the engine flags that follow `--`."""
    split = argv.index("--") if "--" in argv else len(argv)
    parser = build_parser("gpu", __doc__)
    add, steps = parser.add_argument, [*CHECKS, *COMPARISONS]
    add("--only", nargs="+", choices=steps, default=steps, help="the steps to run (default: all)")
    add("--model", default=DEFAULT_MODEL, help="a small chat model, by name or as a directory")
    add(
        "--shapes",
        nargs="+",
        choices=("small", "8b"),
        default=("small", "8b"),
        help="the models to benchmark: --model, and Llama 3 8B's layers with dummy weights",
    )
    add(
        "--streams",
        nargs="+",
        type=int,
        default=(1, 64, 256, 512),
        help="numbers of concurrent requests to measure throughput at",
    )
    add("--rounds", type=int, default=3, help="runs behind each median")
    add(
        "--api-server-count",
        type=int,
        default=4,
        help="also compare with a vllm serve that has this many API servers; 1 skips that",
    )
    add(
        "--prefix-tokens",
        type=int,
        default=8000,
        help="length of the prefix that tier-speed loads from host memory",
    )
    add("--host-gib", type=int, default=8, help="size of the host tier for tier-speed, in GiB")
    add("--dyn-python", default=sys.executable, help="a Python interpreter that has vLLM")
    add("--logs", type=Path, help="directory for the servers' logs (default: a temporary one)")
    return parser.parse_args(argv[:split]), argv[split + 1 :]


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).absolute()
    files = ["*.json", "*.jinja", "*.safetensors"]
    return Path(snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"]))


def make_dummy_8b_model(small: Path, directory: Path) -> BenchmarkModel:
    """Give the small model's tokenizer Llama 3 8B's layers.

    Dummy weights run as fast as real ones, and need no download.
    """
    directory.mkdir(exist_ok=True)
    for file in (*small.glob("*.json"), *small.glob("*.jinja")):
        shutil.copyfile(file, directory / file.name)
    config = json.loads((small / "config.json").read_text()) | LLAMA_3_8B_LAYERS
    (directory / "config.json").write_text(json.dumps(config))
    return BenchmarkModel("8b", directory, ("--load-format", "dummy"))


def main(argv: list[str]) -> int:
    args, engine_flags = parse_arguments(argv)
    log_dir = args.logs or Path(tempfile.mkdtemp(prefix="dyn-gpu-check-"))
    log_dir.mkdir(parents=True, exist_ok=True)
    print(f"The servers' logs go to {log_dir}.", flush=True)
    starter = ServerStarter(args.dyn_python, engine_flags, log_dir)
    small = find_model(args.model)
    settings = ComparisonSettings(
        args.streams, args.rounds, args.api_server_count, args.prefix_tokens, args.host_gib
    )
    models = [BenchmarkModel("small", small, ())] if "small" in args.shapes else []
    if "8b" in args.shapes:
        models.append(make_dummy_8b_model(small, log_dir / "8b-shape"))
    problems = []
    for name in args.only:
        try:
            if name in CHECKS:
                print(f"pass  {name}: {CHECKS[name](starter, small)}", flush=True)
            else:
                for model in models:
                    problems += COMPARISONS[name](starter, model, settings)
        except (CheckFailed, httpx.HTTPError) as error:
            problems.append(f"{name}: {error}")
            print(f"FAIL  {problems[-1]}", flush=True)
    if problems:
        print("\nFailed checks and missed targets:", *problems, sep="\n  ")
        return 1
    print("\nNothing failed.")
    return 0
