"""A simulated engine core for `vllm-rs`, so that vLLM's Rust frontend can be measured alone.

    python vllm_core.py MODEL_DIR HANDSHAKE_PORT RANK NUM_RANKS STEP_MS

This script runs in vLLM's environment, without importing vLLM. Its messages are those of
`vllm.v1.engine`. Every step gives each request one random word, and there is no prefix cache.
"""

import json
import random
import re
import sys
import time
from pathlib import Path

import msgspec
import zmq

ADD, ABORT, UTILITY = b"\x00", b"\x01", b"\x03"
FINISHED_BY_LENGTH = 1


class SimulatedCore:
    """One data-parallel rank, connected to the frontend."""

    def __init__(self, model: Path, handshake_port: int, rank: int, num_ranks: int) -> None:
        vocabulary = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
        self._word_ids = [n for word, n in vocabulary.items() if re.fullmatch("Ġ[a-z]{3,}", word)]
        self._rank = rank
        self._tokens_left: dict[str, int] = {}
        self._handshake = self._connect(zmq.DEALER, f"tcp://127.0.0.1:{handshake_port}")
        self._report("HELLO")
        addresses = msgspec.msgpack.decode(self._handshake.recv())["addresses"]
        self._requests = self._connect(zmq.DEALER, addresses["inputs"][0])
        self._outputs = self._connect(zmq.PUSH, addresses["outputs"][0])
        self._requests.send(msgspec.msgpack.encode(_describe_engine(rank, num_ranks)))
        self._report("READY", parallel_config_hash="simulated")

    def run(self, step_s: float) -> None:
        while True:
            self._requests.poll(0 if self._tokens_left else None)
            while self._requests.poll(0):
                kind, payload = self._requests.recv_multipart()[:2]
                self._handle(kind, msgspec.msgpack.decode(payload))
            time.sleep(step_s)
            self._step()

    def _connect(self, kind: int, address: str) -> zmq.Socket:
        socket = zmq.Context.instance().socket(kind)
        socket.identity = self._rank.to_bytes(2, "little")
        socket.connect(address)
        return socket

    def _report(self, status: str, **fields: str) -> None:
        message = {"status": status, "local": False, "headless": True, **fields}
        self._handshake.send(msgspec.msgpack.encode(message))

    def _handle(self, kind: bytes, message: list) -> None:
        if kind == ADD:
            request_id, _, _, sampling, *_ = message
            self._tokens_left[request_id] = sampling.get("max_tokens", 16)
        elif kind == ABORT:
            for request_id in message:
                self._tokens_left.pop(request_id, None)
        elif kind == UTILITY:
            _, call_id, method, *_ = message
            result = ["generate"] if "task" in method else None
            self._send([], utility_output=[call_id, None, [None, result]])

    def _step(self) -> None:
        left = {request_id: count - 1 for request_id, count in self._tokens_left.items()}
        self._tokens_left = {request_id: count for request_id, count in left.items() if count}
        outputs = []
        for request_id, count in left.items():
            finish = None if count else FINISHED_BY_LENGTH
            outputs.append([request_id, [random.choice(self._word_ids)], None, None, finish])
        if outputs:
            self._send(outputs, finished=[*left.keys() - self._tokens_left.keys()])

    def _send(
        self, outputs: list, utility_output: list | None = None, finished: list | None = None
    ) -> None:
        message = [self._rank, outputs, None, time.monotonic(), utility_output, finished or None]
        self._outputs.send(msgspec.msgpack.encode(message))


def _describe_engine(rank: int, num_ranks: int) -> dict[str, object]:
    """Return the fields that an `EngineCoreReadyResponse` must have."""
    sizes = ("world", "tensor_parallel", "pipeline_parallel", "decode_context_parallel")
    return {
        **{f"{name}_size": 1 for name in sizes},
        "data_parallel_size": num_ranks,
        "data_parallel_rank": rank,
        "dp_stats_address": None,
        "instance_id": "simulated",
        "vllm_version": "0.36.0",
        "dtype": "float32",
        "block_size": 16,
        "num_gpu_blocks": 2**16,
        "max_model_len": 2**17,
        "max_num_seqs": 2**10,
        "max_num_batched_tokens": 2**13,
        "supports_lora": False,
        "max_loras": 0,
    }


if __name__ == "__main__":
    SimulatedCore(Path(sys.argv[1]), *map(int, sys.argv[2:5])).run(float(sys.argv[5]) / 1000)
