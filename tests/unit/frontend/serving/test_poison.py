import asyncio

import pytest

from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import Request, Sampling
from dyn_cli.frontend.serving.poison import PoisonRequestDetector


class Trial:
    """One worker, on which all requests take a step together."""

    def __init__(self, max_tries=3):
        self.suspects = PoisonRequestDetector(max_tries, on_vacancy=lambda: None)
        self.deaths = 0

    async def run(self, names, kills):
        """The outcome for each. `kills` is given the killer's outputs in this try and in all."""
        requests = {
            name: Request(
                id=name, token_ids=list(name.encode()), sampling=Sampling(max_tokens=2000)
            )
            for name in names
        }
        records = {name: self.suspects.admit(requests[name]) for name in names}
        totals, running, outcomes = dict.fromkeys(names, 0), {}, {}
        while waiting := [name for name in names if name not in outcomes]:
            for name in waiting:
                if name not in running and not self.suspects.must_wait(records[name]):
                    self.suspects.note_start(records[name], "w")
                    running[name] = 0
            is_dead = "killer" in running and kills(running["killer"], totals["killer"])
            self.deaths += is_dead
            for name, outputs in list(running.items()):
                record, verdict = records[name], "goes on"
                if is_dead:
                    verdict = self.suspects.judge(
                        record, requests[name], "w", running.pop(name), totals[name]
                    )
                else:
                    running[name], totals[name] = outputs + 1, totals[name] + 1
                    if totals[name] == 2000:
                        verdict, _ = "done", running.pop(name)
                if name not in running or running[name] == record.probation_outputs:
                    self.suspects.release(record)
                if verdict != "goes on":
                    outcomes[name] = verdict
            await asyncio.sleep(0)
        return outcomes


@pytest.mark.parametrize("names", [("killer", "a", "b"), ("a", "b", "killer")])
@pytest.mark.parametrize(
    "kills",
    [lambda now, _: True, lambda now, _: now == 30, lambda _, total: total == 500],
    ids=["at once", "soon after each start", "at one token"],
)
async def test_a_killer_fails_alone_and_is_then_refused(names, kills):
    trial = Trial()
    assert await trial.run(names, kills) == {"killer": "guilty", "a": "done", "b": "done"}
    assert trial.deaths == 3
    with pytest.raises(EngineError, match="refused for 10 minutes"):
        await trial.run(["killer"], kills)


async def test_one_that_outlasts_its_turn_is_caught_when_it_is_sent_again():
    trial, names = Trial(), ("killer", "a")

    def kills(now, _):
        return now == 300

    assert set((await trial.run(names, kills)).values()) == {"out of tries"}
    assert await trial.run(names, kills) == {"killer": "guilty", "a": "done"}
    assert trial.deaths == 4


async def test_with_fewer_tries_nobody_is_blamed():
    trial = Trial(max_tries=2)
    for _ in range(2):
        assert await trial.run(["killer"], lambda *_: True) == {"killer": "out of tries"}
