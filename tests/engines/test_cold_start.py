"""One launch of each engine whose worker bypasses the fork server, and so starts as in production.

The model has a tokenizer and a tool-call parser that dyn does not support, a LoRA adapter, and KV
offloading, whose settings must reach the subprocesses that the engine spawns.
"""

import psutil
import pytest

from tests.support.chats import WEATHER, say
from tests.support.engines import SGLANG, VLLM, kill_engine_core
from tests.support.lora import build_lora_flags, make_adapter
from tests.support.models import model_dir, model_without_tokenizer_json
from tests.support.server import is_running
from tests.support.tiers import disk_flags, wait_for_tier_stat

pytestmark = pytest.mark.engine

FLAGS = {
    "vllm": ("--tool-call-parser", "xlam", "--max-model-len", 1024),
    "sglang": (
        *("--tool-call-parser", "step3", "--context-length", 1024, "--page-size", 32),
        *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
    ),
}


@pytest.fixture(scope="module", params=[VLLM, SGLANG], ids=str)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cold")
    model = model_without_tokenizer_json(directory / "model")
    (model / "model.safetensors").symlink_to(model_dir(weights=True) / "model.safetensors")
    with engine.serve(
        *(model, *FLAGS[engine.name], "--dyn-max-restarts", 0),
        *build_lora_flags(engine, make_adapter(directory / "adapter", model)),
        *("--dyn-kv-host-size", "128MiB", *disk_flags(directory / "kv")),
        cold_worker=True,
    ) as server:
        yield server


def ask_for_the_capital(server, **fields):
    question = [say("user", "What is the capital of France?")]
    fields |= {"temperature": 0, "max_tokens": 12, "logprobs": True, "tools": [WEATHER]}
    (choice,) = server.chat(question, **fields).json()["choices"]
    return choice


def test_the_engines_processors_handle_what_dyns_cannot(server):
    assert server.stages() == ("engine", "engine")
    choice = ask_for_the_capital(server)
    assert "Paris" in choice["message"]["content"]
    assert " Paris" in [token["token"] for token in choice["logprobs"]["content"]]


def test_the_lora_adapter_changes_the_response(server):
    adapted = ask_for_the_capital(server, model="odd")
    assert adapted["message"] != ask_for_the_capital(server)["message"]


def test_the_engines_subprocess_saves_blocks_to_disk(server):
    server.complete(list(range(1000, 1040)), max_tokens=2)
    wait_for_tier_stat(server, "disk", "saved_blocks", 1)


def test_no_process_listens_beyond_loopback(server):
    sockets = [s for process in server.descendants() for s in process.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_the_engine_cores_death_ends_the_server_and_all_of_its_processes(server):
    # This test must come last.
    processes = server.descendants()
    kill_engine_core(*server.workers())
    assert server.exit_status() == 1
    assert "No worker is left: worker-0 failed: " in server.log
    assert not any(map(is_running, processes))
