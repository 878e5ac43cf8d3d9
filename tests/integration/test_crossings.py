"""Features that users combine, on `sim`. test_several_frontends.py has stored responses."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chats import TOOL_TEMPLATE, hermes, script
from tests.support.lora import make_adapter
from tests.support.media import MEDIA_TEMPLATE, draw_disc, encode_image, make_media_model
from tests.support.models import EMBEDDER, download_model
from tests.support.server import Server, wait_until
from tests.support.tiers import complete_greedily, disk_flags, make_prompt, sum_tier_stat
from tests.support.tiny_models import FOR_ENGINES, make_tiny_model

pytestmark = pytest.mark.slow

_CONTENT = MEDIA_TEMPLATE[
    MEDIA_TEMPLATE.index("{% if m.content") : MEDIA_TEMPLATE.index("<|im_end|>")
]
AGENT_TEMPLATE = TOOL_TEMPLATE.replace(
    "{{- message.content }}", "{%- set m = message %}{% if m.content %}" + _CONTENT + "{% endif %}"
)


def test_an_agents_turn_with_an_image_and_strict_tools_survives_a_migration(tmp_path):
    source = {"type": "base64", "media_type": "image/png"}
    source["data"] = base64.b64encode(encode_image(draw_disc("red"))).decode()
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "image", "source": source}],
    }
    schema = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
    note = "The disc is red. " * 30
    request = {
        "model": "",
        "max_tokens": 500,
        "tools": [{"name": "look", "input_schema": schema, "strict": True}],
        "messages": [
            {"role": "user", "content": "Look at it."},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {"note": ""}}],
            },
            {"role": "user", "content": [result]},
        ],
        "extra_body": script(hermes("look", note=note)),
    }
    flags = ("--backend", "sim", "--dyn-workers", 2, "--chat-template", AGENT_TEMPLATE)
    with Server(make_media_model(tmp_path), *flags) as server, server.ready().anthropic() as client:
        expected = client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            next(event for event in stream if event.type == "input_json")
            server.signal_busy_worker()
            migrated = stream.get_final_message()
        assert server.model()["moves"]["crash"] == 1
        assert [(block.name, block.input) for block in migrated.content] == [
            ("look", {"note": note})
        ]
        assert migrated.usage.output_tokens == expected.usage.output_tokens
        assert expected.usage.input_tokens > 64  # the image's tokens
        request["extra_body"] = script(hermes("look", other=1))
        with pytest.raises(Exception, match="400"):
            client.messages.create(**request)


def test_the_split_works_with_a_disk_tier_a_grammar_and_an_adapter(tmp_path):
    model, prompt = tmp_path / "model", make_prompt(0, 801)
    make_tiny_model(model, **FOR_ENGINES)
    flags = ("--backend", "sim", "--step-ms", 1, "--dyn-prefill-workers", 1)
    flags += ("--dyn-kv-host-size", "8MiB", *disk_flags(tmp_path / "kv"))
    fields = {"model": "odd", "ignore_eos": False, "structured_outputs": {"regex": "[a-z]{30}"}}
    adapter = make_adapter(tmp_path / "adapter", model)
    with Server(model, *flags) as server:
        complete_greedily(server.ready(), prompt)
        assert server.command("load-lora", "odd", adapter).returncode == 0
        adapted, cached_tokens = complete_greedily(server, prompt, **fields)
        assert (cached_tokens, server.model()["splits"]["split"]) == (0, 2)
        wait_until(lambda: sum_tier_stat(server, "disk", "saved_blocks") >= 100)
        assert server.stop() == 0
    with Server(model, *flags) as server:
        assert server.ready().command("load-lora", "odd", adapter).returncode == 0
        assert complete_greedily(server, prompt, **fields) == (adapted, 800)
        assert server.model()["splits"]["split"] == 0


def test_all_choices_of_a_split_request_finish_during_a_rolling_update(tmp_path):
    for seed in range(2):
        make_tiny_model(tmp_path / str(seed), seed=seed, **FOR_ENGINES)
    flags = ("--backend", "sim", "--dyn-prefill-workers", 1, "--prefill-tokens-per-s", 250)
    with Server(tmp_path / "0", *flags) as server, ThreadPoolExecutor() as client:
        response = client.submit(server.ready().complete, make_prompt(0, 900), n=3, max_tokens=2)
        wait_until(lambda: server.total("engine_running"))
        assert server.command("update-weights", tmp_path / "1").returncode == 0
        assert len(response.result().raise_for_status().json()["choices"]) == 3


def test_workers_that_autoscaling_adds_during_a_weight_update_get_the_new_weights(tmp_path):
    for seed in range(2):
        make_tiny_model(tmp_path / str(seed), seed=seed, **FOR_ENGINES)
    flags = ("--backend", "sim", "--dyn-workers", "1..3", "--max-num-seqs", 1, "--step-ms", 2)
    replies, is_done = set(), False
    with (
        Server(tmp_path / "0", *flags, "--startup-s", 1) as server,
        ThreadPoolExecutor(6) as threads,
    ):

        def keep_asking():
            while not is_done:
                response = server.chat(max_tokens=30, ignore_eos=True).raise_for_status()
                version, worker = map(
                    response.headers.get, ("x-dyn-weight-version", "x-dyn-worker")
                )
                replies.add((version, worker, response.json()["choices"][0]["message"]["content"]))

        server.ready()
        clients = [threads.submit(keep_asking) for _ in range(6)]
        try:
            wait_until(lambda: "starting" in server.states())
            assert (
                server.command("update-weights", tmp_path / "1", "--version", "new").returncode == 0
            )
            wait_until(lambda: sum(version == "new" for version, *_ in set(replies)) >= 3)
        finally:
            is_done = True
        assert [client.result() for client in clients] == [None] * 6
    assert len({(version, text) for version, _, text in replies}) == 2


def test_an_embedder_serves_on_while_chat_models_are_swapped(model, tmp_path):
    swapped = {"model": str(model), "dyn-workers": "0..1", "dyn-gpus": 0}
    embedder = {"model": str(download_model(EMBEDDER, weights=False)), "dyn-gpus": 1}
    pools = {"red": swapped, "blue": swapped, "embedder": embedder}
    config = {"backend": "sim", "tensor-parallel-size": 1, "step-ms": 1}
    config["pools"] = [{"name": n, "served-model-name": n, **pool} for n, pool in pools.items()]
    (path := tmp_path / "pools.yaml").write_text(json.dumps(config))
    with Server("--config", path, env={"CUDA_VISIBLE_DEVICES": "0,1"}) as server:

        def embed():
            return server.http.post("/v1/embeddings", json={"input": "Rain."}).json()["data"]

        server.ready()
        expected = embed()
        with ThreadPoolExecutor(1) as thread:
            chats = thread.submit(lambda: [server.chat(model=n) for n in ("red", "blue", "red")])
            while not chats.done():
                assert embed() == expected
        assert all(response.is_success for response in chats.result())
        assert server.log.count("Scaling red from 0 to 1") == 2
        assert "Scaling embedder" not in server.log
