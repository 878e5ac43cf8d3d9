"""Embeddings, scores and transcripts from the real engines, compared with transformers."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers

from dyn_cli.frontend.media.audio import decode_samples
from tests.support.engines import ENGINES, SGLANG
from tests.support.media import encode_audio, speak
from tests.support.models import EMBEDDER, RERANKER, WHISPER, download_model

pytestmark = pytest.mark.engine

QUERY = "What is the capital of France?"
TEXTS = ["The cat sits on the mat.", "Paris is the capital of France.", "Ünï 雪", "word " * 254]


def serve(backend, model, *vllm_flags):
    sglang_flags = ("--mem-fraction-static", 0.5)  # On a CPU, its own estimate is below 0.
    flags = {"vllm": vllm_flags, "sglang": sglang_flags}.get(backend, ())
    return ENGINES[backend].serve(model, *flags)


def run_reference(model_class, directory, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    with torch.inference_mode():
        return model_class.from_pretrained(directory)(**tokenizer(*texts, return_tensors="pt"))


@pytest.mark.parametrize("backend", ["transformers", "vllm", "sglang"])
def test_embeddings_equal_those_of_transformers(backend, tmp_path):
    model = download_model(EMBEDDER)
    if backend == "sglang":  # It can pool only by the first token.
        model = shutil.copytree(model, tmp_path / "model")
        (model / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    with serve(backend, model) as server, server.openai() as client:
        data = client.embeddings.create(model="", input=TEXTS).data
        assert "Use /v1/embeddings" in server.chat().json()["error"]["message"]
    for text, entry in zip(TEXTS, data, strict=True):
        states = run_reference(transformers.AutoModel, model, text).last_hidden_state[0]
        expected = states[0] if backend == "sglang" else states.mean(0)
        assert np.dot(entry.embedding, (expected / expected.norm()).tolist()) == pytest.approx(
            1, abs=1e-4
        )


def test_sglang_rejects_a_model_that_it_would_pool_wrongly():
    result = SGLANG.run_dyn("serve", download_model(EMBEDDER), "--port", 0, *SGLANG.flags)
    assert result.returncode == 2
    assert "mean pooling, where SGLang uses cls pooling" in " ".join(result.stderr.split())


@pytest.mark.parametrize("backend", ["transformers", "vllm", "sglang"])
def test_scores_equal_those_of_transformers(backend):
    model, model_class = download_model(RERANKER), transformers.AutoModelForSequenceClassification
    with serve(backend, model) as server:
        scores = server.http.post("/score", json={"text_1": QUERY, "text_2": TEXTS}).json()
        classes = server.http.post("/classify", json={"input": QUERY}).json()
    expected = [run_reference(model_class, model, QUERY, text).logits.item() for text in TEXTS]
    assert [entry["score"] for entry in scores["data"]] == pytest.approx(expected, abs=1e-3)
    alone = run_reference(model_class, model, QUERY).logits.item()
    assert classes["data"][0]["probs"] == pytest.approx([alone], abs=1e-3)


def test_a_classifier_without_tokenizer_json_gives_labels_and_probabilities():
    model = download_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    texts = ["A fine film.", "It was neither good nor short."]
    with serve("transformers", model) as server:
        data = server.http.post("/classify", json={"input": texts}).json()["data"]
    assert [entry["label"] for entry in data] == ["POSITIVE", "NEGATIVE"]
    for text, entry in zip(texts, data, strict=True):
        logits = run_reference(transformers.AutoModelForSequenceClassification, model, text).logits
        assert entry["probs"] == pytest.approx(logits[0].softmax(0).tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def speech():
    """Return a sentence's samples, and what transformers itself hears in them."""
    samples, directory = speak("The weather is very nice today."), download_model(WHISPER)
    resampled = np.frombuffer(decode_samples(encode_audio(samples), 30), "h") / 2**15
    processor = transformers.AutoProcessor.from_pretrained(directory)
    features = processor(resampled, sampling_rate=16000, return_tensors="pt").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(directory)
    output = model.generate(features, language="en", task="transcribe")
    return samples, processor.decode(output[0], skip_special_tokens=True).strip()


@pytest.mark.parametrize("backend", ["transformers", "vllm"])
def test_whisper_hears_what_transformers_hears(backend, speech):
    samples, expected = speech
    long = np.concatenate([samples, np.zeros(22050 * 30, "h"), speak("Good morning, everyone.")])
    flags = ("--max-num-seqs", 4, "--max-num-batched-tokens", 2048)
    with serve(backend, download_model(WHISPER), *flags) as server, server.openai() as client:
        transcribe = client.audio.transcriptions.create
        assert transcribe(model="", file=encode_audio(samples)).text == expected
        mp3 = encode_audio(long, "mp3", "mp3")
        verbose = transcribe(model="", file=mp3, language="en", response_format="verbose_json")
        webm = encode_audio(samples, "webm", "libopus")
        form = {"files": {"file": webm}, "data": {"response_format": "srt"}}
        subtitles = server.http.post("/v1/audio/translations", **form).text
    assert "very nice today" in verbose.segments[0].text
    assert any("morning" in each.text and each.end > 32 for each in verbose.segments)
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\n.*nice", subtitles)
