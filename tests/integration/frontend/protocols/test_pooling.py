"""The routes for embeddings, reranking, scores and speech, on sim."""

import json
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import yaml

from tests.support.engines import ROOT
from tests.support.media import encode_audio
from tests.support.models import EMBEDDER, RERANKER, WHISPER, download_model
from tests.support.server import Server, environment, run_dyn

TEXTS = ["The cat sat.", "Paris is the capital of France.", "Rain."]
QUERY = "What is the capital of France?"
SILENCE = encode_audio(np.zeros(22050, "h"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    config = yaml.safe_load((ROOT / "configs/retrieval.yaml").read_text())
    config["pools"].append({"name": "speech", "model": WHISPER, "served-model-name": "speech"})
    for pool in config["pools"]:
        directory = (
            model if pool["name"] == "chat" else download_model(pool["model"], weights=False)
        )
        pool |= {"model": str(directory), "backend": "sim", "step-ms": 1}
        pool.pop("device", None)
    config["pools"][1] |= {"dyn-workers": 2, "max-num-batched-tokens": 64}
    config["pools"].append(config["pools"].pop(0))  # The default model then generates no text.
    file = tmp_path_factory.mktemp("config") / "dyn.yaml"
    file.write_text(yaml.safe_dump(config, sort_keys=False))
    with Server("--config", file) as running:
        yield running.ready()


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def embed(server, texts, **fields):
    data = post(server, "/v1/embeddings", input=texts, **fields)["data"]
    return [entry["embedding"] for entry in data]


def tokenize(name, *texts):
    file = download_model(name, weights=False) / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    tokenizer.no_padding()
    return tokenizer.encode(*texts).ids


def test_every_form_of_input_and_output_gives_the_same_embeddings(server):
    expected, token_ids = embed(server, TEXTS), [tokenize(EMBEDDER, text) for text in TEXTS]
    with server.openai() as client:  # It asks for base64.
        response = client.embeddings.create(model="embedder", input=TEXTS)
    assert [entry.embedding for entry in response.data] == expected == embed(server, token_ids)
    assert embed(server, TEXTS[1]) == embed(server, token_ids[1]) == expected[1:2]
    assert response.usage.prompt_tokens == sum(map(len, token_ids))


def test_fewer_dimensions_are_the_leading_ones_scaled_to_length_1(server):
    (whole,), (short,) = embed(server, QUERY), embed(server, QUERY, dimensions=200)
    assert short == pytest.approx([value / math.hypot(*whole[:200]) for value in whole[:200]])


def test_truncation_keeps_the_special_tokens(server):
    assert embed(server, "one two three", truncate_prompt_tokens=4) == embed(server, "one two")
    assert embed(server, "a " * 999, truncate_prompt_tokens=-1) == embed(server, "a " * 254)


def test_a_batch_is_spread_over_the_workers_and_survives_the_loss_of_one(server):
    texts = [f"text {n} " * 20 for n in range(1000)]
    expected = embed(server, texts, dimensions=32)
    ranks = [w["ranks"][0] for w in server.workers() if w["model"] == "embedder"]
    assert min(rank["requests"] for rank in ranks) > 300
    with ThreadPoolExecutor() as threads:
        result = threads.submit(embed, server, texts, dimensions=32)
        server.signal_busy_worker()
        assert result.result() == expected
    server.wait_until_all_ready()


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
@pytest.mark.parametrize("name", ["reranker", "embedder"])
def test_rerank_sorts_the_scores_of_score(server, route, name):
    data = post(server, "/score", model=name, queries=QUERY, documents=TEXTS)["data"]
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    body = post(server, route, model=name, query=QUERY, documents=documents, top_n=1)
    assert body["results"] == [
        {"index": 1, "relevance_score": data[1]["score"], "document": {"text": TEXTS[1]}}
    ]


def test_a_pair_has_the_tokens_that_the_tokenizer_gives_it(server):
    usage = post(server, "/score", text_1=QUERY, text_2=TEXTS[1])["usage"]
    assert usage["prompt_tokens"] == len(tokenize(RERANKER, QUERY, TEXTS[1]))


def test_a_long_document_is_cut_only_on_request_or_on_coheres_route(server):
    body = {"query": QUERY, "documents": ["a " * 999]}
    assert server.http.post("/v1/rerank", json=body).json()["error"]["param"] == "documents[0]"
    assert post(server, "/v2/rerank", **body)["usage"]["prompt_tokens"] == 512
    usage = post(server, "/v1/rerank", **body, max_tokens_per_doc=1)["usage"]
    assert usage["prompt_tokens"] == len(tokenize(RERANKER, QUERY, "a"))


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "Use /v1/chat/completions"),
        ("/v1/embeddings", {"model": "speech", "input": "a"}, "Use /v1/audio/transcriptions"),
        ("/v1/embeddings", {"model": "reranker", "input": "a"}, "Use /v1/rerank"),
        ("/v1/completions", {"model": "embedder", "prompt": "a"}, "Use /v1/embeddings"),
        ("/v1/embeddings", {"input": ["a", "a " * 300]}, "input[1] has 302 tokens"),
        ("/v1/embeddings", {"input": [[1], []]}, "input[1] is empty"),
        ("/v1/embeddings", {"input": [99999]}, "token id 99999"),
        ("/v1/embeddings", {"input": [1, "a"]}, "mixes token ids"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "--dyn-max-inputs"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "embeddings have 384"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "fp8"}, "not supported"),
        ("/score", {"text_1": ["a", "b"], "text_2": TEXTS}, "2 queries and 3 documents"),
        ("/v1/audio/transcriptions", {}, "multipart/form-data"),
    ],
)
def test_a_bad_request_gets_a_400_with_the_fix(server, route, body, words):
    response = server.http.post(route, json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("file", "fields", "words"),
    [
        (b"not audio", {}, "The file is damaged"),
        (b"", {}, "The file is damaged"),
        (SILENCE, {"model": "chat"}, "Use /v1/chat/completions"),
        (SILENCE, {"language": "klingon"}, "one of these codes"),
        (SILENCE, {"temperature": "warm"}, "must be a number"),
        (SILENCE, {"temperature": "7"}, "temperature"),
        (SILENCE, {"response_format": "doc"}, "'srt'"),
        (SILENCE, {"timestamp_granularities[]": "word"}, "not supported"),
        (SILENCE, {"timestamp_granularities[]": ["word", "segment"]}, "not supported"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_a_bad_transcription_request_gets_a_400(server, file, fields, words):
    response = server.http.post("/v1/audio/transcriptions", files={"file": file}, data=fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_streamed_transcript_equals_the_whole_one(server):
    file = encode_audio(np.zeros(22050 * 70, "h"), "flac", "flac")
    with server.openai() as client:
        whole = client.audio.transcriptions.create(model="speech", file=file)
        stream = client.audio.transcriptions.create(model="speech", file=file, stream=True)
        *deltas, done = stream
    assert len(deltas) == 3
    assert "".join(event.delta for event in deltas) == done.text == whole.text
    assert whole.usage.seconds == 70


def test_a_long_recording_counts_as_one_request(server):
    def count_requests():
        pattern = r'request_duration_seconds_count\S*"speech"\S* (\S+)'
        return sum(map(float, re.findall(pattern, server.http.get("/metrics").text)))

    before, file = count_requests(), encode_audio(np.zeros(22050 * 40, "h"))
    with server.openai() as client:
        client.audio.transcriptions.create(model="speech", file=file)
    assert count_requests() == before + 1


def test_without_a_name_token_counts_and_echoes_use_the_model_that_generates(server):
    messages = [{"role": "user", "content": QUERY}]
    expected = server.chat(messages, max_tokens=1).json()["usage"]["prompt_tokens"]
    assert post(server, "/v1/messages/count_tokens", messages=messages)["input_tokens"] == expected
    counted = post(server, "/v1/responses/input_tokens", input=QUERY, truncation="auto")
    assert counted["input_tokens"] == expected
    prompt = post(server, "/tokenize", model="chat", prompt=QUERY)["tokens"]
    assert server.complete(prompt, echo=True).json()["choices"][0]["text"].startswith(QUERY)


def test_the_retrieval_example_uses_all_three_models(server):
    result = subprocess.run(
        [sys.executable, ROOT / "examples/retrieval.py", QUERY],
        env=environment(OPENAI_BASE_URL=f"{server.url}/v1", OPENAI_API_KEY="unused"),
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith("Source: Paris is the capital of France.\nAnswer: "), result


@pytest.mark.parametrize(
    ("workload", "name"), [("embed", "embedder"), ("rerank", "reranker"), ("transcribe", "speech")]
)
def test_dyn_bench_has_a_workload_for_each_task(server, workload, name):
    flags = ("--workload", workload, "--model", name, "--requests", 3, "--json")
    result = server.command("bench", *flags)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["requests"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "check"), [(EMBEDDER, "embed"), (RERANKER, "classify"), (WHISPER, "transcribe")]
)
def test_dyn_verify_runs_the_checks_of_the_models_task(name, check):
    result = run_dyn("verify", download_model(name, weights=False), "--backend", "sim", "--json")
    outcomes = {row["check"]: row["result"] for row in json.loads(result.stdout)["checks"]}
    assert outcomes == {check: "pass", "clean_exit": "pass"}
