"""The command `python -m benchmarks NAME [ARGS]`, which runs one benchmark or lists them all."""

import importlib
import sys
from typing import NamedTuple


class Benchmark(NamedTuple):
    """One row of the list of benchmarks."""

    module: str
    """A module of this package with `main(argv)`, which may return an exit status."""
    summary: str


BENCHMARKS = {
    "agents": Benchmark(
        "agents", "Compare frontends' CPU time for a coding agent's turns: dyn, Dynamo and vllm-rs."
    ),
    "autoscaling": Benchmark(
        "autoscaling", "Measure autoscaling, the accuracy of `dyn replay`, and waking a model."
    ),
    "cache-hits": Benchmark(
        "cache_hits", "Compare the prefix cache hit rates of dyn's router and NVIDIA Dynamo's."
    ),
    "chaos": Benchmark(
        "chaos.main", "Check that no response changes while workers are killed, frozen and drained."
    ),
    "costly-requests": Benchmark(
        "costly_requests", "Measure what the costliest requests do to other clients' streams."
    ),
    "cluster": Benchmark("cluster", "Measure one frontend's cost with up to 1,000 workers."),
    "dynamo": Benchmark("dynamo", "Compare dyn's CPU time, latency and memory with Dynamo's."),
    "engines": Benchmark(
        "engines", "Compare dyn's throughput or launch time with an engine's own server."
    ),
    "failures": Benchmark(
        "failures", "Measure a killed worker, 2,000 streams, a long run and 50 reloads."
    ),
    "gpu": Benchmark("gpu.main", "Check dyn with vLLM on a GPU, and compare it with `vllm serve`."),
    "growth": Benchmark(
        "growth", "Measure how CPU time per token grows with streams, output and prompt length."
    ),
    "kv-offload": Benchmark(
        "kv_offload",
        "Measure what offloading the KV cache to host memory and disk gains and costs.",
    ),
    "llamacpp": Benchmark(
        "llamacpp", "Compare the llamacpp backend's throughput with that of llama-server."
    ),
    "modalities": Benchmark(
        "modalities", "Compare embedding throughput, or measure the pause that an image causes."
    ),
    "output-formats": Benchmark(
        "output_formats", "Count the chat templates whose tool calls dyn reads back exactly."
    ),
    "overhead": Benchmark(
        "overhead", "Measure single parts: parsers, `dyn --help`, batching, grammars and memory."
    ),
    "router-speed": Benchmark("router_speed", "Time routing decisions and prefix index updates."),
    "schema-coverage": Benchmark(
        "schema_coverage", "Count the JSON schemas that each grammar backend supports."
    ),
    "split": Benchmark("split", "Measure the prefill/decode split, and pulls between workers."),
    "streams": Benchmark(
        "streams", "Compare the CPU time per token of text, reasoning and tool calls in each API."
    ),
}


def format_usage() -> str:
    width = max(map(len, BENCHMARKS))
    rows = [f"  {name:{width}}  {benchmark.summary}" for name, benchmark in BENCHMARKS.items()]
    hint = "Run them on idle cores. `python -m benchmarks NAME --help` describes one."
    return "\n".join(["usage: python -m benchmarks NAME [ARGS]", "", *rows, "", hint])


def main(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print(format_usage())
        return 0
    name, *arguments = argv
    if name not in BENCHMARKS:
        names = ", ".join(BENCHMARKS)
        print(f"There is no benchmark named {name!r}. Use one of: {names}.", file=sys.stderr)
        return 2
    # Import only the chosen benchmark: most need the test dependencies, and `gpu` must not.
    module = importlib.import_module(f"benchmarks.{BENCHMARKS[name].module}")
    return module.main(arguments) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
