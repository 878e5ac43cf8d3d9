"""Sequences migrate when their worker crashes, hangs or drains."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from benchmarks.chaos.streams import run_chaos
from tests.support.chats import TOOL_TEMPLATE, WEATHER, hermes, script
from tests.support.constraints import AMBIGUOUS_GRAMMAR
from tests.support.in_process import InProcessServer
from tests.support.plugins import CRASH_PROMPT, HANG_PROMPT, install_plugins
from tests.support.server import Server, join_text, wait_until

pytestmark = pytest.mark.slow

ALWAYS_RESTART = ("--dyn-crash-window", 0, "--dyn-stall-timeout", 2)
LONG = {"ignore_eos": True, "max_tokens": 150}
WORDS = {"type": "array", "items": {"enum": ["left", "right"]}, "minItems": 40, "maxItems": 40}
CONSTRAINED = {"structured_outputs": {"json": WORDS}}


def collect_choices(events):
    """Return every choice that a client gets, with each call's random id replaced by True."""
    choices = [c for event in events if event != "[DONE]" for c in event["choices"]]
    for choice in choices:
        for call in choice["delta"].get("tool_calls", ()):
            call["id"] = "id" in call
    return sorted(choices, key=lambda choice: choice["index"])


def chat_despite_signal(server, signal_number, **fields):
    with ThreadPoolExecutor() as client:
        response = client.submit(server.chat, **fields)
        wait_until(lambda: server.total("engine_running"))
        server.signal_busy_worker(signal_number)
        return response.result()


class TestTwoWorkers:
    @pytest.fixture(scope="class")
    @staticmethod
    def shared_server(start_sim):
        with start_sim(
            "--dyn-workers", 2, "--chat-template", TOOL_TEMPLATE, *ALWAYS_RESTART
        ) as server:
            yield server.ready()

    @pytest.fixture
    def server(self, shared_server):
        shared_server.wait_until_all_ready()
        yield shared_server
        shared_server.wait_until_idle()

    def check_migration(self, server, signal_number, **fields):
        fields["stream_options"] = {"include_usage": True}
        with server.stream(**fields) as events:
            *expected, usage, _ = events
        migrations = sum(server.model()["moves"].values())
        with server.stream(**fields) as events:
            start = [next(events) for _ in range(8)]
            server.signal_busy_worker(signal_number)
            *rest, migrated_usage, _ = events
        assert sum(server.model()["moves"].values()) > migrations
        assert collect_choices(start + rest) == collect_choices(expected)
        for name in ("prompt_tokens", "completion_tokens"):
            assert migrated_usage["usage"][name] == usage["usage"][name]

    @pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
    def test_every_choice_continues_token_for_token(self, server, signal_number):
        self.check_migration(
            server, signal_number, **LONG, n=2, logprobs=True, return_token_ids=True
        )

    def test_an_open_tool_call_keeps_its_id(self, server):
        reply = "<think>Hm.</think>" + hermes("get_weather", city="雪🦊 " * 15)
        self.check_migration(server, signal.SIGKILL, tools=[WEATHER], **script(reply))

    def test_dyns_own_engines_resume_inside_a_grammar(self, server):
        self.check_migration(server, signal.SIGKILL, **CONSTRAINED)

    def test_a_pinned_request_waits_for_its_worker(self, server):
        self.check_migration(server, signal.SIGKILL, **LONG, dyn={"worker": "worker-1"})


class TestAnEngineThatCannotResume:
    @pytest.fixture(scope="class")
    @staticmethod
    def shared_server(model, tmp_path_factory):
        env = install_plugins(tmp_path_factory.mktemp("plugin"), fragile="FRAGILE")
        flags = ("--backend", "fragile", *ALWAYS_RESTART, "--dyn-progress-timeout", 1)
        with Server(model, *flags, "--dyn-drain-timeout", 0, env=env) as server:
            yield server.ready()

    @pytest.fixture
    def server(self, shared_server):
        shared_server.wait_until_all_ready()
        return shared_server

    def test_a_stream_waits_for_the_only_worker_and_drains_use_up_no_attempts(self, server):
        fields = LONG | {"max_tokens": 300}
        expected = server.chat(**fields).json()["choices"][0]["message"]["content"]
        with server.stream(**fields) as events:
            for signal_number in (signal.SIGKILL, *[signal.SIGTERM] * 3):
                server.signal_busy_worker(signal_number)
            assert join_text(events) == expected

    def test_a_grammar_starts_over_if_nothing_was_sent(self, server):
        expected = server.chat(**CONSTRAINED).json()
        found = chat_despite_signal(server, signal.SIGKILL, **CONSTRAINED).json()
        assert found["choices"] == expected["choices"]
        assert found["usage"]["total_tokens"] == expected["usage"]["total_tokens"]

    def test_a_grammar_that_was_partly_sent_goes_on(self, server):
        # Without its grammar, sim writes plain words, so each token here has to be sampled again.
        fields = {"structured_outputs": {"regex": "([0-9]{3}-){12}"}, "max_tokens": 100}
        with server.stream(**fields) as events:
            start = [next(events) for _ in range(4)]
            server.signal_busy_worker()
            *rest, last, _ = events
        assert re.fullmatch("([0-9]{3}-){12}", join_text([*start, *rest, last]))
        assert last["choices"][0]["finish_reason"] == "stop"

    def test_a_grammar_that_slows_every_step_ends_its_own_request(self, server):
        response = server.complete("a", max_tokens=500, min_tokens=500, **AMBIGUOUS_GRAMMAR)
        assert response.status_code == 400
        assert "--dyn-max-mask-time" in response.text

    def test_a_request_that_kills_engines_fails_alone_and_only_once(self, server):
        restarts = server.workers()[0]["restarts"]
        with ExitStack() as stack:
            others = [stack.enter_context(server.stream(**LONG)) for _ in range(3)]
            for _ in range(2):
                assert server.complete(CRASH_PROMPT).status_code == 500
            assert [len(join_text(events).split()) for events in others] == [150] * 3
        assert server.workers()[0]["restarts"] == restarts + 4

    def test_an_engine_without_progress_is_replaced(self, server):
        with server.stream(**LONG) as events:
            with server.unread_request("/v1/completions", prompt=HANG_PROMPT):
                wait_until(lambda: server.total("active_requests") == 2)
            assert len(join_text(events).split()) == 150
        assert "made no progress" in server.log


def test_requests_wait_for_a_restart_for_only_so_long(card):
    flags = ("--dyn-wait-timeout", 0.2)
    with InProcessServer(card, *flags, engine_flags=(), restarts_worker=False) as server:
        with server.stream(ignore_eos=True) as events:
            server.crash_worker()
            *_, error, _ = events
        assert "--dyn-wait-timeout" in error["error"]["message"]
        assert server.http.get("/dyn/status").json()["queued"] == 0


@pytest.mark.parametrize("prefill_workers", [0, 1])
def test_no_request_is_lost_under_random_faults(prefill_workers):
    report = run_chaos(requests=300, faults=9, workers=2, seed=0, prefill_workers=prefill_workers)
    assert bool(report["splits"]["split"]) == bool(prefill_workers)
    assert not any(report["problems"].values()), report
    assert report["moves"]["crash"]
