"""A request that crashes the engine must fail alone, while the requests beside it finish."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing

import pytest

from dyn_cli.backends import sim
from dyn_cli.core.errors import EngineDied
from dyn_cli.core.tasks import wait_first
from tests.support.in_process import InProcessServer, keep_frontend_busy
from tests.support.server import join_text, wait_until

POISON, FIRST, SECOND = 5, 6, 7  # each is a request's only prompt token
MAX_TOKENS = 650


class CrashingEngines:
    """Starts `sim` engines that die when `should_crash` says so for the `POISON` request.

    `should_crash` gets the request's number of tokens in this attempt, and in all attempts.
    """

    def __init__(self, should_crash):
        self.should_crash = should_crash
        self.crashes = 0
        self.is_paused = False

    def start(self, launch):
        return CrashingEngine(self, sim.BACKEND.start(launch))


class CrashingEngine:
    def __init__(self, engines, inner):
        self._engines, self._inner, self._crashed = engines, inner, asyncio.Event()
        self.info, self.load, self.close = inner.info, inner.load, inner.close

    async def run(self, publish):
        await wait_first(self._inner.run(publish), self._crashed.wait())
        self._engines.crashes += 1
        raise EngineDied("The engine crashed.")

    async def generate(self, request):
        while self._engines.is_paused:  # noqa: ASYNC110 (another thread ends the pause)
            await asyncio.sleep(0.005)
        is_poison, tokens = request.token_ids == [POISON], 0
        async with aclosing(self._inner.generate(request)) as outputs:
            async for output in outputs:
                if is_poison and self._engines.should_crash(
                    tokens, len(request.generated) + tokens
                ):
                    self._crashed.set()
                    raise EngineDied("The engine crashed.")
                tokens += len(output.token_ids)
                yield output


def send(server, prompt):
    return server.complete([prompt], max_tokens=MAX_TOKENS, ignore_eos=True)


def send_together(server, engines, prompts):
    """Start the requests in this order but in one engine step, and return their statuses."""
    engines.is_paused, responses = True, {}
    with ThreadPoolExecutor(len(prompts)) as clients:
        for prompt in prompts:
            responses[prompt] = clients.submit(send, server, prompt)
            wait_until(lambda: server.http.get("/dyn/status").json()["queued"] == len(responses))
        engines.is_paused = False
    return {prompt: response.result().status_code for prompt, response in responses.items()}


@pytest.mark.parametrize(
    ("should_crash", "max_crashes"),
    [(lambda *_: True, 4), (lambda tokens, _: tokens == 100, 5), (lambda _, n: n == 150, 5)],
    ids=["at once", "some time after each start", "at one token"],
)
def test_a_poison_request_fails_alone_and_is_then_rejected(card, should_crash, max_crashes):
    engines = CrashingEngines(should_crash)
    with InProcessServer(card, start=engines.start) as server:
        statuses = send_together(server, engines, (FIRST, POISON, SECOND))
        assert statuses == {POISON: 500, FIRST: 200, SECOND: 200}
        assert "rejected for 10 minutes" in send(server, POISON).text
    assert 3 <= engines.crashes <= max_crashes


def test_merged_outputs_hide_a_poison_request_for_only_one_crash(card):
    engines = CrashingEngines(lambda tokens, _: tokens == 100)
    flags = ("--dyn-max-output-delay", 0.002)
    with keep_frontend_busy(), InProcessServer(card, *flags, start=engines.start) as server:
        statuses = send_together(server, engines, (FIRST, POISON, SECOND))
    assert statuses == {POISON: 500, FIRST: 200, SECOND: 200}
    assert engines.crashes <= 6


def test_one_more_crash_finds_a_poison_request_among_eight_times_as_many(card):
    engines, others = CrashingEngines(lambda *_: True), range(10, 40)
    with InProcessServer(card, start=engines.start) as server:
        statuses = send_together(server, engines, (*others, POISON))
    assert statuses == {POISON: 500} | dict.fromkeys(others, 200)
    assert engines.crashes <= 4


def test_a_request_that_crashes_engines_at_ever_new_points_is_given_up(card, monkeypatch):
    monkeypatch.setattr("dyn_cli.frontend.serving.poison._SAME_OUTAGE_S", 0)
    engines = CrashingEngines(lambda tokens, _: tokens == 5 + 5 * engines.crashes)
    with InProcessServer(card, start=engines.start) as server:
        assert send(server, POISON).status_code == 503
    assert engines.crashes == 12


def test_crashes_that_no_request_causes_fail_no_stream(card):
    with InProcessServer(card, engine_flags=("--step-ms", 2)) as server, ExitStack() as stack:
        fields = {"ignore_eos": True, "max_tokens": 900}
        streams = [stack.enter_context(server.stream(**fields)) for _ in range(4)]
        for restarts in range(1, 7):
            target = server.total("output_tokens") + 40 * restarts
            wait_until(lambda target=target: server.total("output_tokens") > target)
            server.crash_worker()
            wait_until(lambda n=restarts: server.workers()[0]["restarts"] == n)
            server.wait_until_all_ready()
        assert [len(join_text(events).split()) for events in streams] == [900] * 4


def test_with_fewer_than_three_attempts_no_request_is_blamed(card):
    engines = CrashingEngines(lambda *_: True)
    with InProcessServer(card, "--dyn-max-tries", 2, start=engines.start) as server:
        assert [send(server, POISON).status_code for _ in range(2)] == [503, 503]
    assert engines.crashes == 4
