"""The `dyn` command with the trtllm backend, on the stand-in engine."""

import pytest

from tests.support.engines import ROOT
from tests.support.media import ask_about, make_media_model
from tests.support.server import Server, run_dyn, wait_until
from tests.support.tiers import make_prompt
from tests.support.trtllm import TRTLLM_ENV, TRTLLM_FLAGS

pytestmark = pytest.mark.slow

NGRAM = "speculative_config={decoding_type: NGram, max_draft_len: 3}"


def test_dyn_verify_passes_with_attention_dp(model):
    flags = ("--backend", "trtllm", *TRTLLM_FLAGS, "--set", NGRAM)
    result = run_dyn("verify", model, *flags, env=TRTLLM_ENV)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.split() for line in result.stdout.partition("\n\n")[0].splitlines()]
    skipped = [name for name, verdict, *_ in rows if verdict != "pass"]
    assert skipped == ["thinking_token_budget", "include_reasoning", "lora"]
    assert "has not yet run on the real engine" in result.stderr


def test_the_example_serves_with_the_engines_processors_and_speculative_decoding(model):
    args = (
        *(model, "--config", ROOT / "configs/trtllm.yaml", "--dyn-workers", 1, *TRTLLM_FLAGS),
        *("--dyn-backend-preprocessor", "--dyn-backend-postprocessor", "--dyn-log-speculation"),
        *("--set", NGRAM),
    )
    with Server(*args, env=TRTLLM_ENV) as server:
        response = server.ready().chat(temperature=0, return_token_ids=True, dyn={"dp_rank": 1})
        (choice,), usage = response.json()["choices"], response.json()["usage"]
        assert server.stages() == ("engine", "engine")
        assert (choice["finish_reason"], choice["token_ids"][-1]) == ("stop", 2)
        assert usage["completion_tokens"] == len(choice["token_ids"])
        server.wait_for_log("speculation: request=")
        drafts = 'dyn_spec_drafts_total{dp_rank="1",worker="worker-0"}'
        wait_until(lambda: drafts in server.http.get("/metrics").text)
        assert server.stop() == 0


def test_bad_options_end_the_launch_before_any_worker(model, tmp_path):
    (file := tmp_path / "options.yaml").write_text("kv_cache_config: {dtipe: fp8}")
    args = ("--backend", "trtllm", "--port", 0, "--extra_llm_api_options", file)
    result = run_dyn("serve", model, *args, env=TRTLLM_ENV)
    assert result.returncode == 2
    assert "dtipe" in result.stderr
    assert "worker-0" not in result.stderr


def test_the_engines_death_fails_the_launch(model, tmp_path):
    env = TRTLLM_ENV | {"TRTLLM_STAND_IN_CRASH_FILE": tmp_path / "crash"}
    with Server(model, "--backend", "trtllm", "--dyn-max-restarts", 0, env=env) as server:
        with server.ready().stream(after=2, ignore_eos=True, max_tokens=8000) as events:
            (tmp_path / "crash").touch()
            assert any("error" in event for event in list(events)[-2:])
        assert server.exit_status() == 1
        assert "TensorRT-LLM's executor died" in server.log


def test_an_image_is_expanded_counted_and_cached_apart_from_another(tmp_path):
    with Server(make_media_model(tmp_path), "--backend", "trtllm", env=TRTLLM_ENV) as server:
        assert server.ready().chat(ask_about("green"), max_tokens=1).is_success, server.log
        text_tokens = server.chat(ask_about(), max_tokens=1).json()["usage"]["prompt_tokens"]
        usages = [
            server.chat(ask_about(color), max_tokens=1).json()["usage"]
            for color in ("red", "red", "blue")
        ]
    assert {usage["prompt_tokens"] for usage in usages} == {text_tokens + 2 + 224 // 4}
    hits = [usage["prompt_tokens_details"]["cached_tokens"] > 56 for usage in usages]
    assert hits == [False, True, False]


def test_a_split_request_has_the_tokens_of_an_unsplit_one(model):
    flags = ("--backend", "trtllm", "--dyn-prefill-workers", 1, "--dyn-min-split-tokens", 100)
    fields = {"prompt": make_prompt(0, 200), "temperature": 0, "logprobs": 2, "max_tokens": 8}
    with Server(model, *flags, env=TRTLLM_ENV) as server:
        split = server.ready().complete(**fields).json()["choices"]
        assert server.model()["splits"]["failed"] == 0
        whole = server.complete(**fields, cache_salt="new", prompt_logprobs=0).json()["choices"]
        assert (whole[0]["text"], whole[0]["logprobs"]) == (split[0]["text"], split[0]["logprobs"])
        assert server.model()["splits"]["split"] == 1
