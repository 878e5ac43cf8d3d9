"""Real vLLM and real SGLang as two pools of one server."""

import pytest
import yaml

from tests.support.chats import say
from tests.support.engines import SGLANG, VLLM
from tests.support.models import model_dir
from tests.support.server import Server, join_text

pytestmark = pytest.mark.engine

QUESTION = [say("user", "Tell me a story about a fox.")]
FIELDS = {"temperature": 0, "ignore_eos": True, "max_tokens": 60}


def describe_pool(engine, **more):
    """Return a pool for the config file, with the engine's usual flags as keys."""
    flags = " ".join(engine.flags).removeprefix("--").split(" --")
    keys = {name: value or True for name, _, value in (flag.partition(" ") for flag in flags)}
    pool = {"name": engine.name, "backend": engine.name, "dyn-python": engine.fork_server.python}
    return pool | keys | more


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pools = [describe_pool(VLLM, max_model_len=1024), describe_pool(SGLANG, enable_metrics=True)]
    config = tmp_path_factory.mktemp("pools") / "pools.yaml"
    config.write_text(yaml.safe_dump({"pools": pools}))
    with Server(model_dir(weights=True), "--config", config, env=VLLM.env | SGLANG.env) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def texts(server):
    """Each worker's response to the same question."""
    responses = [server.chat(QUESTION, **FIELDS, dyn={"worker": w["id"]}) for w in server.workers()]
    return [response.json()["choices"][0]["message"]["content"] for response in responses]


def test_both_engines_give_the_same_response(server, texts):
    assert [worker["engine"]["backend"] for worker in server.workers()] == ["vllm", "sglang"]
    assert texts[0] == texts[1]


@pytest.mark.usefixtures("texts")
def test_each_engine_exports_its_own_metrics(server):
    lines = server.http.get("/metrics").text.splitlines()
    for worker in server.workers():
        name, label = f"{worker['pool']}:generation_tokens_total", f'worker="{worker["id"]}"'
        assert any(line.startswith(name) and label in line for line in lines)


def test_streams_migrate_to_the_other_engine_even_inside_a_grammar(server, texts):
    regex = {"regex": "([A-Z][a-z]{2,8}, ){6}end"}  # the model would not keep to this by itself
    constrained = {"temperature": 0, "max_tokens": 30, "structured_outputs": regex}
    expected = server.chat(QUESTION, **constrained).json()["choices"][0]["message"]["content"]
    for fields, text in ((FIELDS, texts[0]), (constrained, expected)):
        server.wait_until_all_ready()
        with server.stream(QUESTION, **fields) as events:
            start = [next(events) for _ in range(5)]
            server.signal_busy_worker()
            assert join_text([*start, *events]) == text
    assert server.model()["moves"]["crash"] == 2
