"""`echo`, as evaluation harnesses use it."""

import pytest

from tests.support.chats import script
from tests.support.server import read_events

PROMPT = "The 雪 is"


def test_the_prompt_comes_first_with_its_logprobs(sim):
    fields = {"echo": True, "logprobs": 1, **script(" cold now")}
    body = sim.complete(PROMPT, **fields).json()
    (choice,) = body["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == f"{PROMPT} cold now"
    assert {len(column) for column in scores.values()} == {body["usage"]["total_tokens"]}
    assert (scores["tokens"][0], scores["token_logprobs"][0]) == ("The", None)
    assert all(value < 0 for value in scores["token_logprobs"][1:])
    assert scores["text_offset"][-2:] == [len(PROMPT), len(f"{PROMPT} cold")]

    chunks = [
        e["choices"][0] for e in list(read_events(sim.complete(PROMPT, stream=True, **fields)))[:-1]
    ]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    assert {name: [v for c in chunks for v in c["logprobs"][name]] for name in scores} == scores


@pytest.mark.parametrize("logprobs", [None, 0])
def test_max_tokens_0_only_scores_each_prompt(sim, logprobs):
    prompts = [
        sim.http.post("/tokenize", json={"prompt": p}).json()["tokens"] for p in (PROMPT, "A")
    ]
    body = sim.complete(prompts, echo=True, logprobs=logprobs, max_tokens=0, n=2).json()
    assert [choice["text"] for choice in body["choices"]] == [PROMPT, PROMPT, "A", "A"]
    assert body["usage"]["completion_tokens"] == 0
    if logprobs is not None:
        lengths = [len(choice["logprobs"]["tokens"]) for choice in body["choices"][::2]]
        assert lengths == list(map(len, prompts))


def test_max_tokens_0_needs_echo(sim):
    assert sim.complete(PROMPT, max_tokens=0).json()["error"]["param"] == "max_tokens"
