"""Compare dyn's embedding throughput with a peer's, or measure how an image pauses other streams.

`vllm` compares with `vllm serve`. `transformers` compares with sentence-transformers' own `encode`,
called in process. vLLM listens on every interface, so run that one in a network namespace.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from random import Random

import httpx
from PIL import Image

from benchmarks.support.console import add_rounds_argument, build_parser, print_median
from dyn_cli.commands.bench.workloads import COMMON_WORDS
from tests.support.engines import VLLM
from tests.support.media import ask_about, encode_image, make_media_model, to_data_url
from tests.support.models import EMBEDDER, download_model
from tests.support.server import Server, environment, free_port, wait_until

Embed = Callable[[list[str]], object]
TEXTS_PER_ROUND = 128
BATCH_SIZES = (64, 8, 1)

ENCODE_BATCHES = """
import json, sys
from sentence_transformers import SentenceTransformer
model = SentenceTransformer(sys.argv[1], device="cpu")
for line in sys.stdin:
    print(len(model.encode(json.loads(line))), flush=True)
"""


def connect(stack: contextlib.ExitStack, url: str, model: Path) -> Embed:
    http = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=300))
    body = {"model": str(model), "encoding_format": "base64"}
    return lambda texts: http.post(
        "/v1/embeddings", json=body | {"input": texts}
    ).raise_for_status()


def start_vllm_serve(stack: contextlib.ExitStack, model: Path) -> Embed:
    port, quiet = free_port(), subprocess.DEVNULL
    command = [Path(VLLM.python).with_name("vllm"), "serve", model, *VLLM.flags]
    process = stack.enter_context(
        subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=environment(**VLLM.env),
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )
    )
    stack.callback(os.killpg, process.pid, signal.SIGKILL)
    embed = connect(stack, f"http://127.0.0.1:{port}", model)

    def is_serving() -> bool:
        with contextlib.suppress(httpx.HTTPError):
            return bool(embed(["a"]))
        return False

    wait_until(is_serving, 300)
    return embed


def start_sentence_transformers(stack: contextlib.ExitStack, model: Path, python: str) -> Embed:
    command, pipe = [python, "-c", ENCODE_BATCHES, model], subprocess.PIPE
    process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))

    def embed(texts: list[str]) -> None:
        print(json.dumps(texts), file=process.stdin, flush=True)
        assert int(process.stdout.readline()) == len(texts)

    return embed


def time_batches(embed: Embed, texts: list[str], batch_size: int) -> float:
    started = time.perf_counter()
    for start in range(0, len(texts), batch_size):
        embed(texts[start : start + batch_size])
    return time.perf_counter() - started


def compare_embeddings(backend: str, python: str, num_rounds: int) -> None:
    model, random = download_model(EMBEDDER), Random(0)
    flags = (*VLLM.chosen, *VLLM.flags) if backend == "vllm" else ("--backend", backend)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            Server(model, *flags, env=VLLM.env if backend == "vllm" else {})
        )
        if backend == "vllm":
            peer = start_vllm_serve(stack, model)
        else:
            peer = start_sentence_transformers(stack, model, python)
        dyn = connect(stack, server.ready().url, model)
        for batch_size in BATCH_SIZES:
            ratios = []
            for number in range(1 + num_rounds):
                lengths = [random.randint(8, 120) for _ in range(TEXTS_PER_ROUND)]
                texts = [" ".join(random.choices(COMMON_WORDS, k=length)) for length in lengths]
                order = (dyn, peer) if number % 2 else (peer, dyn)
                seconds = {embed: time_batches(embed, texts, batch_size) for embed in order}
                ratios.append(seconds[peer] / seconds[dyn])
            print_median(
                f"Batches of {batch_size}: dyn's throughput", ratios[1:], "times the peer's"
            )


def measure_pause(num_rounds: int) -> None:
    """Send 12-megapixel photos to sim, and time the longest gap in a stream of 1 ms steps."""
    flags = ("--backend", "sim", "--step-ms", 1, "--prefill-tokens-per-s", 0)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Server(make_media_model(Path(scratch)), *flags) as server,
    ):
        server.ready()
        pauses = []
        for number in range(1 + num_rounds):
            noise = Image.frombytes("RGB", (1000, 750), Random(number).randbytes(3 * 750_000))
            photo = encode_image(noise.resize((4000, 3000)), "JPEG")
            body = Path(scratch, "body.json")
            body.write_text(
                json.dumps({"messages": ask_about(to_data_url(photo)), "max_tokens": 1})
            )
            # curl sends the photo, so that this process only reads the stream.
            curl = ["curl", "-sf", "-o", os.devnull, "-d", f"@{body}", "-H", "Expect:"]
            command = [*curl, "--noproxy", "*", f"{server.url}/v1/chat/completions"]
            with server.stream(max_tokens=4000, ignore_eos=True, after=20) as events:
                times = []
                with subprocess.Popen(command) as sender:
                    while sender.poll() is None:
                        next(events)
                        times.append(time.perf_counter())
                assert sender.returncode == 0
            pauses.append(1000 * max(later - earlier for earlier, later in pairwise(times)))
        print_median(f"Longest gap, with a photo of {len(photo) / 1e6:.1f} MB", pauses[1:], "ms")


def main(argv: list[str]) -> None:
    parser = build_parser("modalities", __doc__)
    parser.add_argument("measurement", choices=("vllm", "transformers", "image-pause"))
    parser.add_argument(
        "python",
        nargs="?",
        default=sys.executable,
        help="a Python interpreter that has sentence-transformers (default: this one)",
    )
    add_rounds_argument(parser)
    args = parser.parse_args(argv)
    if args.measurement == "image-pause":
        measure_pause(args.rounds)
    else:
        compare_embeddings(args.measurement, args.python, args.rounds)
