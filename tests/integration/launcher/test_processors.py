"""Servers with dyn's, the engine's and the user's preprocessors and postprocessors."""

import re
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

FAULTY_PROCESSORS = """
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


def read_reply(response):
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    for call in choice["message"].get("tool_calls", ()):
        del call["id"]
    return choice, response.json()["usage"]["prompt_tokens"]


def chat_with_scripted_reply(server, reply, messages=HELLO, **fields):
    return server.chat(messages, dyn={"sim": {"reply": reply}}, **fields)


def read_tool_call_reply(server):
    return read_reply(chat_with_scripted_reply(server, REPLY, tools=[WEATHER]))


@pytest.mark.parametrize(("pre", "post"), [("dyn", "engine"), ("engine", "dyn")])
def test_mixed_processors_give_the_same_response_as_dyns(start_sim, agent_sim, pre, post):
    expected = read_tool_call_reply(agent_sim)
    assert (agent_sim.stages(), expected[0]["finish_reason"]) == (("dyn", "dyn"), "tool_calls")
    flags = FLAGS[pre].format("preprocessor"), FLAGS[post].format("postprocessor")
    with start_sim("--step-ms", 0, "--chat-template", TOOL_TEMPLATE, *flags) as server:
        assert server.ready().stages() == (pre, post)
        assert read_tool_call_reply(server) == expected


class TestFallback:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        directory = model_without_tokenizer_json(tmp_path_factory.mktemp("model"))
        flags = ("--backend", "sim", "--step-ms", 0, "--chat-template", TOOL_TEMPLATE)
        with Server(directory, *flags, env={"CUDA_VISIBLE_DEVICES": "0"}) as server:
            yield server.ready()

    def test_the_fallback_is_announced_with_its_reason(self, server):
        choice = {"code": "engine", "reason": "the model has no tokenizer.json"}
        assert server.model()["preprocessor"] == server.model()["postprocessor"] == choice
        assert "provided by the sim backend, because the model has no tokenizer" in server.log

    def test_the_response_is_the_same_as_with_dyns_processors(self, server, agent_sim):
        assert read_tool_call_reply(server) == read_tool_call_reply(agent_sim)

    def test_the_helper_sees_no_gpu_and_the_frontend_has_no_torch(self, server):
        (frontend,) = server.http.get("/dyn/status").json()["frontends"]
        (helper,) = server.model()["helper_pids"]
        assert psutil.Process(helper).environ()["CUDA_VISIBLE_DEVICES"] == ""
        assert "torch" not in Path(f"/proc/{frontend['pid']}/maps").read_text()

    def test_a_frozen_helper_holds_up_nothing_else_and_a_dead_one_is_replaced(self, server):
        helper = psutil.Process(*server.model()["helper_pids"])
        helper.suspend()
        with server.unread_request(messages=HELLO):
            assert server.complete([1, 2, 3]).status_code == 200
            helper.kill()
            assert server.chat().status_code == 200
        assert server.model()["helper_pids"] not in ([], [helper.pid])


def test_a_template_that_no_preprocessor_can_render_ends_the_launch(model):
    result = run_dyn("serve", model, "--backend", "sim", "--port", 0, "--chat-template", "{% if %}")
    assert (result.returncode, "[worker-0]" in result.stderr) == (2, False)
    assert "error on line 1" in result.stderr.splitlines()[-1]


def test_a_model_without_a_template_completes_and_rejects_chats(tmp_path):
    directory = copy_model(tmp_path, tokenizer_config={"chat_template": None})
    with Server(directory, "--backend", "sim", "--step-ms", 0) as server:
        assert server.ready().stages() == ("engine", "dyn")
        assert server.complete("Once").status_code == 200
        rejection = server.chat()
        assert rejection.status_code == 400
        assert "--chat-template" in rejection.json()["error"]["message"]


class TestCustomProcessors:
    def test_the_documented_examples_run(self, start_sim):
        flags = ("--dyn-preprocessor", f"{EXAMPLES}:HouseRules")
        flags += ("--dyn-postprocessor", f"{EXAMPLES}:Shouting")
        with start_sim("--step-ms", 0, *flags) as server:
            assert server.ready().stages() == ("user", "user")
            choice, _ = read_reply(chat_with_scripted_reply(server, "One.\n\nTwo."))
            assert choice["message"]["content"] == "ONE."
            tokens = server.http.post("/tokenize", json={"messages": HELLO}).json()
            assert "one paragraph" in server.http.post("/detokenize", json=tokens).json()["prompt"]
            rejection = server.chat([say("system", "Mine."), *HELLO])
            assert (rejection.status_code, "its own system" in rejection.text) == (400, True)

    @pytest.fixture(scope="class")
    @staticmethod
    def faulty(start_sim, tmp_path_factory):
        directory = tmp_path_factory.mktemp("cwd")
        (directory / "faulty.py").write_text(FAULTY_PROCESSORS)
        flags = ("--dyn-preprocessor", "faulty:Pre", "--dyn-postprocessor", "faulty:Post")
        with start_sim(
            "--step-ms", 0, *flags, "--dyn-preprocessor-helpers", 2, cwd=directory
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

    def test_a_helpers_error_reaches_the_log_with_its_level(self, faulty):
        assert faulty.complete("raise").status_code == 500
        wait_until(
            lambda: re.search(r"\[frontend\] Error: \S+: The preprocessor failed", faulty.log)
        )

    def test_while_helpers_cannot_restart_requests_get_503(self, faulty):
        broken = Path(psutil.Process(faulty.process.pid).cwd(), "broken")
        broken.touch()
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
    def test_a_processor_that_cannot_load_ends_the_launch(self, model, flag, spec, message):
        result = run_dyn("serve", model, "--backend", "sim", "--port", 0, flag, spec)
        assert result.returncode == 2
        assert message in result.stderr.splitlines()[-1]
