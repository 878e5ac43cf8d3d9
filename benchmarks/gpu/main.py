"""Checks dyn with vLLM on this machine's GPU, then benchmarks it beside `vllm serve`.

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

from benchmarks.gpu.benchmarks import Model, Plan, compare_throughput, compare_tiers
from benchmarks.gpu.checks import CHECKS
from benchmarks.gpu.servers import CheckFailed, Launcher
from dyn_cli.config.options import DEFAULT_MODEL

BENCHMARKS = {"throughput": compare_throughput, "tier-speed": compare_tiers}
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
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser("python -m scripts.gpu_check", description=__doc__)
    add, steps = parser.add_argument, [*CHECKS, *BENCHMARKS]
    add("--only", nargs="+", choices=steps, default=steps, help="The steps to run")
    add("--model", default=DEFAULT_MODEL, help="A small chat model, by name or as a directory")
    add(
        "--shapes",
        nargs="+",
        choices=("small", "8b"),
        default=("small", "8b"),
        help="What to benchmark: that model, and Llama 3 8B's layers with dummy weights",
    )
    add("--streams", nargs="+", type=int, default=(1, 64, 256, 512), help="Concurrent requests")
    add("--rounds", type=int, default=3, help="Runs for each figure, which is their median")
    add("--api-server-count", type=int, default=4, help="For a second vllm serve; 1 leaves it out")
    add("--prefix-tokens", type=int, default=8000, help="The prompt that loads from the host tier")
    add("--host-gib", type=int, default=8, help="The size of the host tier")
    add("--dyn-python", default=sys.executable, help="The interpreter that has vLLM")
    add("--logs", type=Path, help="The directory for the servers' logs. Default: a temporary one")
    return parser.parse_args(argv[:split]), argv[split + 1 :]


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).absolute()
    files = ["*.json", "*.jinja", "*.safetensors"]
    return Path(snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"]))


def make_8b_shape(small: Path, folder: Path) -> Model:
    """Dummy weights give a model's true speed, and need no download."""
    folder.mkdir(exist_ok=True)
    for file in (*small.glob("*.json"), *small.glob("*.jinja")):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((small / "config.json").read_text()) | LLAMA_3_8B_LAYERS
    (folder / "config.json").write_text(json.dumps(config))
    return Model("8b", folder, ("--load-format", "dummy"))


def main(argv: list[str]) -> int:
    args, engine_flags = parse_arguments(argv)
    logs = args.logs or Path(tempfile.mkdtemp(prefix="dyn-gpu-check-"))
    logs.mkdir(parents=True, exist_ok=True)
    print(f"The servers' logs go to {logs}.", flush=True)
    launcher, small = Launcher(args.dyn_python, engine_flags, logs), find_model(args.model)
    plan = Plan(args.streams, args.rounds, args.api_server_count, args.prefix_tokens, args.host_gib)
    models = [Model("small", small, ())] if "small" in args.shapes else []
    if "8b" in args.shapes:
        models.append(make_8b_shape(small, logs / "8b-shape"))
    problems = []
    for name in args.only:
        try:
            if name in CHECKS:
                print(f"pass  {name}: {CHECKS[name](launcher, small)}", flush=True)
            else:
                for model in models:
                    problems += BENCHMARKS[name](launcher, model, plan)
        except (CheckFailed, httpx.HTTPError) as error:
            problems.append(f"{name}: {error}")
            print(f"FAIL  {problems[-1]}", flush=True)
    print("\nFailed or missed:" if problems else "\nNothing failed.", *problems, sep="\n  ")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
