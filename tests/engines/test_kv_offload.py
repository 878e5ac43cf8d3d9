"""The KV tiers under every real engine, whose own cache holds little more than one prompt."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.adapters import make_adapter
from tests.support.engines import SGLANG, VLLM
from tests.support.models import model_dir
from tests.support.server import Server, wait_until
from tests.support.tiers import ask, counted, disk_flags, overlap, prompt_of
from tests.support.tiny_models import make_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

WHOLE = 160  # five blocks
PROMPTS = [prompt_of(n, WHOLE + 5) for n in range(5)]
HOST = ("--dyn-kv-host-size", "24MiB")  # 17 blocks of 1.4 MiB
SMALL = {
    "transformers": ("--block-size", 32, "--num-blocks", 8, "--max-num-batched-tokens", 100),
    "vllm": (
        *("--kv-cache-memory-bytes", "13M", "--max-model-len", 224),
        *("--max-num-batched-tokens", 100, "--max-num-seqs", 4),
    ),
    "sglang": (
        *("--max-total-tokens", 256, "--page-size", 32),
        *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
    ),
}


def serve(backend, *flags):
    model = model_dir(weights=True)
    if engine := {"vllm": VLLM, "sglang": SGLANG}.get(backend):
        flags = (*engine.chosen, *engine.flags, *SMALL[backend], *flags)
        return Server(model, *flags, env=engine.env)
    return Server(model, "--backend", backend, *SMALL[backend], *flags)


@pytest.fixture(scope="module")
def without_tiers():
    """Every backend gives the same greedy answers, which other tests show."""
    with serve("transformers") as server:
        return [ask(server.ready(), prompt)[0] for prompt in PROMPTS]


@pytest.mark.engine
@pytest.mark.parametrize("backend", SMALL)
def test_prefixes_come_back_from_host_and_disk_and_after_a_restart(
    without_tiers, backend, tmp_path
):
    flags = (*HOST, *disk_flags(tmp_path))
    with serve(backend, *flags) as server:
        server.ready()
        for n, prompt in enumerate(PROMPTS):
            assert ask(server, prompt) == (without_tiers[n], 0)
            wait_until(lambda: server.total("disk_blocks") == 5 * (n + 1))  # noqa: B023

        wait_until(lambda: overlap(server, PROMPTS[2])["host"] == WHOLE)
        assert ask(server, PROMPTS[2]) == (without_tiers[2], WHOLE)
        wait_until(lambda: counted(server, "host", "loaded_blocks") == 5)
        assert counted(server, "disk", "loaded_blocks") == 0

        assert overlap(server, PROMPTS[0])["disk"] == WHOLE
        assert ask(server, PROMPTS[0]) == (without_tiers[0], WHOLE)
        wait_until(lambda: counted(server, "disk", "loaded_blocks") == 5)

        assert ask(server, PROMPTS[1], cache_salt="other") == (without_tiers[1], 0)
        wait_until(lambda: server.total("disk_blocks") == 30)
        assert server.stop() == 0
    with serve(backend, *flags) as server:
        assert overlap(server.ready(), PROMPTS[1], cache_salt="other")["disk"] == WHOLE
        assert ask(server, PROMPTS[1], cache_salt="other") == (without_tiers[1], WHOLE)
        assert ask(server, PROMPTS[3]) == (without_tiers[3], WHOLE)
        assert ask(server, PROMPTS[4], prompt_logprobs=0) == (without_tiers[4], 0)


def test_other_weights_or_another_dtype_find_nothing(tmp_path):
    def cached(*flags):
        flags = ("--backend", "transformers", *flags, *disk_flags(tmp_path))
        with Server(folder, "--served-model-name", "same", *flags) as server:
            tokens = ask(server.ready(), list(range(3, 36)))[1]
            wait_until(lambda: server.total("disk_blocks") == 2)
            return tokens

    make_tiny_model(folder := tmp_path / "model")
    assert (cached(), cached("--dtype", "bfloat16")) == (0, 0)
    folder = shutil.move(folder, tmp_path / "moved")
    assert cached("--num-blocks", 9) == 32
    weights = {name: t * 2 for name, t in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert cached() == 0


@pytest.mark.parametrize(
    ("engine", "module", "flags", "clash"),
    [
        (
            VLLM,
            "vllm.kv_offload import add_connector",
            [["--kv-cache-dtype", "fp8"], ["--max-num-seqs", "3"], ["--lora-modules"]],
            ["--kv-offloading-size", "1"],
        ),
        (
            SGLANG,
            "sglang.kv_offload import add_hicache",
            [["--kv-cache-dtype", "fp8_e4m3"], ["--max-total-tokens", "3"], ["--lora-paths"]],
            ["--hicache-storage-backend", "file"],
        ),
    ],
    ids=["vllm", "sglang"],
)
def test_what_changes_the_keys_and_what_clashes(model, tmp_path, engine, module, flags, clash):
    """Without starting the engine."""
    dtype, harmless, adapter = flags
    adapter = [*adapter, f"odd={make_adapter(tmp_path / 'adapter')}"]
    *keys, refusal = engine.evaluate(
        f"""
from pathlib import Path
from types import SimpleNamespace
from dyn_cli.backends.{module} as add
from dyn_cli.backends.{engine.name}.arguments import parse
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.offload import Budget, Offload

folder = {str(tmp_path)!r}

def key(flags):
    offload = Offload(scratch_dir=folder, host=Budget(2**30), disk_dir=folder)
    card = SimpleNamespace(name="model", model_dir={str(model)!r})
    try:
        add(args := parse(flags), SimpleNamespace(offload=offload, card=card, announce=print))
    except ConfigError as error:
        return str(error)
    if theirs := getattr(args, "kv_transfer_config", None):
        return repr(theirs.kv_connector_extra_config["identity"])
    return repr(json.loads(args.hicache_storage_backend_extra_config)["offload"]["identity"])

keys = [key(flags) for flags in ([], {harmless}, {dtype}, {adapter})]
Path(folder, "adapter/adapter_model.safetensors").write_bytes(b"retrained")
print(json.dumps([*keys, key({adapter}), key({clash})]))""",
        with_dyn=True,
    )
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4
    assert f"cannot offload this KV cache: {clash[0]}" in refusal
