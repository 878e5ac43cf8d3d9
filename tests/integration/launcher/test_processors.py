"""Whose code runs each stage: dyn's, the engine's or the user's."""

from pathlib import Path

import psutil
import pytest

from tests.support.chats import TOOL_TEMPLATE, WEATHER, hermes, say
from tests.support.engines import ROOT
from tests.support.models import copy_model, model_without_tokenizer_json
from tests.support.server import HELLO, Server, run_dyn, wait_until

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples/processors.py"
FLAGS = {"dyn": "--no-dyn-backend-{}", "engine": "--dyn-backend-{}"}
REPLY = f"<think>Hm.</think>雪🦊 {hermes('get_weather', city='Oslo')}"

FAULTY = """
import os
from dyn_cli import api

class Pre:
    def __init__(self, card):
        assert not os.path.exists("broken")
        self.default = api.default_preprocessor(card)
        self.decode = self.default.decode
    def encode(self, source):
        match source.text:
            case "die": os._exit(3)
            case "raise": raise KeyError("secret")
            case "junk": return [1, 2]
            case "huge id": return api.Prompt([10**6])
            case "typo": return api.Prompt([5], sampling={"temprature": 0})
            case "short": return api.Prompt([5], sampling={"max_tokens": 2})
        return self.default.encode(source)

class Post:
    def __init__(self, card):
        self.default = api.default_postprocessor(card)
    def begin(self, request):
        return self if request.sampling.max_tokens == 13 else self.default.begin(request)
    def push(self, token_ids, finish):
        return "junk"
"""


def reply_of(response):
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    for call in choice["message"].get("tool_calls", ()):
        del call["id"]
    return choice, response.json()["usage"]["prompt_tokens"]


def scripted(server, reply, messages=HELLO, **fields):
    return server.chat(messages, dyn={"sim": {"reply": reply}}, **fields)


def test_all_four_combinations_give_one_answer(start_sim):
    answers = []
    for pre, post in [(pre, post) for pre in FLAGS for post in FLAGS]:
        flags = FLAGS[pre].format("preprocessor"), FLAGS[post].format("postprocessor")
        with start_sim("--step-ms", 0, "--chat-template", TOOL_TEMPLATE, *flags) as server:
            assert server.ready().stages() == (pre, post)
            answers.append(reply_of(scripted(server, REPLY, tools=[WEATHER])))
    assert answers[0][0]["finish_reason"] == "tool_calls"
    assert answers == answers[:1] * 4


class TestFallback:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        folder = model_without_tokenizer_json(tmp_path_factory.mktemp("model"))
        flags = ("--backend", "sim", "--step-ms", 0)
        with Server(folder, *flags, env={"CUDA_VISIBLE_DEVICES": "0"}) as server:
            yield server.ready()

    def test_it_is_announced_with_its_reason(self, server):
        stage = {"code": "engine", "reason": "the model has no tokenizer.json"}
        assert server.model()["preprocessor"] == server.model()["postprocessor"] == stage
        assert "Preprocessor: the sim backend's, because the model has no tokenizer" in server.log

    def test_the_answer_is_the_same(self, server, sim):
        assert reply_of(scripted(server, "雪 and more")) == reply_of(scripted(sim, "雪 and more"))

    def test_the_helper_sees_no_gpu_and_the_frontend_has_no_torch(self, server):
        (frontend,) = server.http.get("/dyn/status").json()["frontends"]
        (helper,) = server.model()["helper_pids"]
        assert psutil.Process(helper).environ()["CUDA_VISIBLE_DEVICES"] == ""
        assert "torch" not in Path(f"/proc/{frontend['pid']}/maps").read_text()

    def test_a_frozen_helper_holds_up_nothing_else_and_a_dead_one_is_replaced(self, server):
        helper = psutil.Process(*server.model()["helper_pids"])
        helper.suspend()
        with server.unanswered(messages=HELLO):
            assert server.complete([1, 2, 3]).status_code == 200
            helper.kill()
            assert server.chat().status_code == 200
        assert server.model()["helper_pids"] not in ([], [helper.pid])


@pytest.mark.parametrize("stage", ["preprocessor", "postprocessor"])
def test_the_fallback_can_be_forbidden(tmp_path, stage):
    folder = model_without_tokenizer_json(tmp_path)
    result = run_dyn("serve", folder, "--backend", "sim", "--port", 0, f"--no-dyn-backend-{stage}")
    assert result.returncode == 2
    assert f"dyn's own {stage} cannot be used: the model has no tokenizer.json" in result.stderr


def test_a_model_without_a_template_completes_and_refuses_to_chat(tmp_path):
    folder = copy_model(tmp_path, tokenizer_config={"chat_template": None})
    with Server(folder, "--backend", "sim", "--step-ms", 0) as server:
        assert server.ready().stages() == ("engine", "dyn")
        assert server.complete("Once").status_code == 200
        refusal = server.chat()
        assert refusal.status_code == 400
        assert "--chat-template" in refusal.json()["error"]["message"]


class TestUsersOwn:
    def test_the_documented_examples_run(self, start_sim):
        flags = ("--dyn-preprocessor", f"{EXAMPLES}:HouseRules")
        flags += ("--dyn-postprocessor", f"{EXAMPLES}:Shouting")
        with start_sim("--step-ms", 0, *flags) as server:
            assert server.ready().stages() == ("user", "user")
            choice, _ = reply_of(scripted(server, "One.\n\nTwo."))
            assert choice["message"]["content"] == "ONE."
            tokens = server.http.post("/tokenize", json={"messages": HELLO}).json()
            assert "one paragraph" in server.http.post("/detokenize", json=tokens).json()["prompt"]
            refusal = server.chat([say("system", "Mine."), *HELLO])
            assert (refusal.status_code, "its own system" in refusal.text) == (400, True)

    @pytest.fixture(scope="class")
    @staticmethod
    def faulty(start_sim, tmp_path_factory):
        folder = tmp_path_factory.mktemp("cwd")
        (folder / "faulty.py").write_text(FAULTY)
        flags = ("--dyn-preprocessor", "faulty:Pre", "--dyn-postprocessor", "faulty:Post")
        with start_sim(
            "--step-ms", 0, *flags, "--dyn-preprocessor-helpers", 2, cwd=folder
        ) as server:
            yield server.ready()

    @pytest.mark.parametrize(
        ("prompt", "max_tokens", "status"),
        [
            ("die", 4, 500),
            ("raise", 4, 500),
            ("junk", 4, 500),
            ("typo", 4, 500),
            ("huge id", 4, 400),
            ("Hi", 13, 500),
        ],
    )
    def test_a_fault_costs_one_request(self, faulty, prompt, max_tokens, status):
        response = faulty.complete(prompt, max_tokens=max_tokens)
        assert (response.status_code, "secret" in response.text) == (status, False)
        assert faulty.complete("Hi").status_code == 200
        wait_until(lambda: len(faulty.model()["helper_pids"]) == 2)

    def test_while_helpers_cannot_restart_requests_get_503(self, faulty):
        (broken := Path(psutil.Process(faulty.process.pid).cwd(), "broken")).touch()
        for pid in faulty.model()["helper_pids"]:
            psutil.Process(pid).kill()
        wait_until(lambda: faulty.complete("Hi").status_code == 503)
        broken.unlink()
        wait_until(lambda: faulty.complete("Hi").status_code == 200)

    def test_a_preprocessor_can_adjust_the_sampling(self, faulty):
        assert faulty.complete("short", max_tokens=9).json()["usage"]["completion_tokens"] == 2

    @pytest.mark.parametrize(
        ("flag", "spec", "message"),
        [
            ("--dyn-preprocessor", "no_such_module:make", "No module named 'no_such_module'"),
            ("--dyn-preprocessor", f"{EXAMPLES}:Shouting", "lacks encode and decode()"),
            ("--dyn-postprocessor", f"{EXAMPLES}:nothing", "has no function or class nothing"),
            ("--dyn-postprocessor", "gone.py:make", "gone.py does not exist"),
            ("--dyn-postprocessor", "plain", "must look like my_module:make"),
        ],
        ids=["module", "protocol", "factory", "file", "syntax"],
    )
    def test_one_that_cannot_load_ends_the_launch(self, model, flag, spec, message):
        result = run_dyn("serve", model, "--backend", "sim", "--port", 0, flag, spec)
        assert result.returncode == 2
        assert message in result.stderr.splitlines()[-1]
