"""dyn's throughput over that of the engine's own server, in alternating pairs. Run it on idle
cores, in a network namespace:

python -m scripts.benchmark_engines vllm | sglang | transformers [TRANSFORMERS_PYTHON]

The last needs an interpreter with `transformers[serving]`.
"""

import contextlib
import signal
import statistics
import sys
from pathlib import Path

from benchmarks.overhead import ROUNDS, report
from benchmarks.support.loads import bench
from benchmarks.support.servers import Commands, Running, serving
from tests.support.engines import SGLANG, VLLM
from tests.support.models import model_dir
from tests.support.server import DYN

MODEL = str(model_dir(weights=True))
LOAD = "--prompt-tokens 100 --max-tokens 48 --warmup 0"
Server = tuple[Commands, dict[str, str | None]]


def server(*command: object, env: dict[str, str | None]) -> Server:
    return lambda port: [[*map(str, command), "--host", "127.0.0.1", "--port", str(port)]], env


def servers(backend: str, python: str = sys.executable) -> dict[str, Server]:
    if backend == "transformers":
        own = (Path(python).with_name("transformers"), "serve", MODEL, "--dtype", "float32")
        spinning = {"OMP_WAIT_POLICY": "ACTIVE"}
        return {
            "dyn": server(DYN, "serve", MODEL, "--backend", backend, env={}),
            "serve, batching": server(*own, "--continuous-batching", env=spinning),
            "serve, plain": server(*own, env={}),
        }
    engine = {"vllm": VLLM, "sglang": SGLANG}[backend]
    own = (Path(engine.python).with_name("vllm"), "serve", MODEL)
    flags = (*engine.flags, "--max-model-len", 1024)
    if engine is SGLANG:
        own, flags = (
            (engine.python, "-m", "sglang.launch_server", "--model-path", MODEL),
            engine.flags,
        )
    return {
        "dyn": server(DYN, "serve", MODEL, *engine.chosen, *flags, env=engine.env),
        "its own server": server(*own, *flags, env=engine.env),
    }


def main(backend: str, *python: str) -> None:
    # transformers' server has no ignore_eos, so there the rates count what each one generated.
    extra = (
        '{"temperature":0,"ignore_eos":null}' if backend == "transformers" else '{"temperature":0}'
    )

    def rate(running: Running, streams: int, seed: int) -> float:
        flags = f"{LOAD} -c {streams} -n {streams} --seed {seed} --model {MODEL} --extra {extra}"
        running.signal(signal.SIGCONT)
        result = bench(running.url, flags)
        running.signal(signal.SIGSTOP)
        assert not result["failed"], result
        return result["output_tokens_per_s"]

    with contextlib.ExitStack() as stack:
        started = {}
        for name, (commands, env) in servers(backend, *python).items():
            started[name] = stack.enter_context(serving(commands, env, MODEL))
            started[name].signal(signal.SIGSTOP)  # some spin while they are idle
        for streams in (8, 1) if backend == "transformers" else (8,):
            names = [name for name in started if streams == 1 or name != "serve, plain"]
            _, *rounds = [
                {
                    name: rate(started[name], streams, 10 * streams + n)
                    for name in names[:: -1 if n % 2 else 1]
                }
                for n in range(1 + ROUNDS)
            ]
            for name in names[1:]:
                theirs = statistics.median(rates[name] for rates in rounds)
                ratios = [rates["dyn"] / rates[name] for rates in rounds]
                report(f"{streams} at once, over {name} ({theirs:.1f}/s)", ratios, "times")


if __name__ == "__main__":
    main(*sys.argv[1:])
