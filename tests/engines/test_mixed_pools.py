"""Real vLLM and real SGLang in one tree."""

import pytest
import yaml

from tests.support.chats import say
from tests.support.engines import SGLANG, VLLM
from tests.support.models import model_dir
from tests.support.server import Server, text_of

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1500)]


def pool_of(engine, **more):
    flags = " ".join(engine.flags).removeprefix("--").split(" --")
    keys = {name: value or True for name, _, value in (flag.partition(" ") for flag in flags)}
    return {"name": engine.name, "backend": engine.name, "dyn-python": engine.python} | keys | more


def test_a_stream_moves_to_the_other_engine_and_both_show_their_own_metrics(tmp_path):
    pools = [pool_of(VLLM, max_model_len=1024), pool_of(SGLANG, enable_metrics=True)]
    (config := tmp_path / "pools.yaml").write_text(yaml.safe_dump({"pools": pools}))
    question = [say("user", "Tell me a story about a fox.")]
    fields = {"temperature": 0, "ignore_eos": True, "max_tokens": 60}
    with Server(model_dir(weights=True), "--config", config, env=VLLM.env | SGLANG.env) as server:
        workers = server.ready(900).workers()
        assert [worker["engine"]["backend"] for worker in workers] == ["vllm", "sglang"]
        texts = {
            server.chat(question, **fields, dyn={"worker": w["id"]}).json()["choices"][0][
                "message"
            ]["content"]
            for w in workers
        }
        lines = server.http.get("/metrics").text.splitlines()
        for worker in workers:
            name, label = f"{worker['pool']}:generation_tokens_total", f'worker="{worker["id"]}"'
            assert any(line.startswith(name) and label in line for line in lines)

        with server.stream(question, **fields) as events:
            start = [next(events) for _ in range(10)]
            server.strike()
            assert {text_of([*start, *events])} == texts
        assert server.model()["moves"]["crash"] == 1
        assert [rank["requests"] for w in server.workers() for rank in w["ranks"]] == [2]
