"""Runs llama.cpp's own server from the xllamacpp wheel: `python llama_server.py MODEL PORT ...`.

This is the C++ code of `llama-server`, HTTP included, from the very binary that dyn calls.
"""

import signal
import sys

import xllamacpp


def main(model: str, port: str, threads: str, slots: str, context: str, kv_layout: str) -> None:
    params = xllamacpp.CommonParams()
    params.model.path = model
    params.hostnames, params.port = ["127.0.0.1"], int(port)
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = int(threads)
    params.n_parallel, params.n_ctx = int(slots), int(context)
    params.kv_unified = kv_layout == "unified"
    _server = xllamacpp.Server(params)  # It serves on threads of its own, for as long as it exists.
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
