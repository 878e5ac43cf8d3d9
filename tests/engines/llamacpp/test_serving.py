"""`dyn serve model.gguf` on the real model, compared with transformers, on one shared server."""

from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest
import torch
import transformers

from tests.support.chats import TOOL_TEMPLATE, say
from tests.support.constraints import Pet, force_tool
from tests.support.gguf_models import convert_to_gguf
from tests.support.models import model_dir
from tests.support.server import Server, join_text

pytestmark = pytest.mark.engine

QUESTIONS = ["What is the capital of France?", "Repeat this: 雪🦊 naïve", "Count from 1 to 20."]
CHATS = [[say("user", question)] for question in QUESTIONS]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "smol.gguf"
    for_tools = {"tokenizer.chat_template.tool_use": TOOL_TEMPLATE}  # the model's own has no tools
    convert_to_gguf(model_dir(weights=True), path, "F16", for_tools)
    flags = ("--dyn-workers", 2, "--threads", 1, "--max-model-len", 512, "--num-blocks", 64)
    with Server(
        path, "--served-model-name", "smol", "--reasoning-parser", "none", *flags
    ) as server:
        server.ready().wait_until_all_ready()
        yield server
        assert "dyn's tokenizer encodes" not in server.log
        assert server.stop() == 0
    path.unlink()


def test_prompts_greedy_text_and_logprobs_match_transformers(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir())
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir(), dtype="float32")
    fields = {"temperature": 0, "max_tokens": 16, "logprobs": True, "return_token_ids": True}
    with ThreadPoolExecutor(3) as threads:
        responses = list(threads.map(lambda chat: server.chat(chat, **fields).json(), CHATS))
    for chat, response in zip(CHATS, responses, strict=True):
        (choice,) = response["choices"]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        assert server.http.post("/tokenize", json={"messages": chat}).json()["tokens"] == prompt
        # One pass over dyn's tokens gives the token that greedy decoding would choose after each.
        with torch.no_grad():
            logits = model(torch.tensor([prompt + choice["token_ids"]])).logits
        best = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert choice["token_ids"] == best.indices.tolist()
        assert choice["message"]["content"] == tokenizer.decode(
            best.indices, skip_special_tokens=True
        )
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(best.values.tolist(), abs=0.05)
    assert "Paris" in responses[0]["choices"][0]["message"]["content"]
    assert responses[0]["choices"][0]["finish_reason"] == "stop"


def test_the_router_sends_a_repeated_prompt_to_the_worker_that_cached_it(server):
    chat = [say("user", "Name a colour. " * 10)]
    first, second = (server.chat(chat, temperature=0, max_tokens=2) for _ in range(2))
    assert second.json()["choices"] == first.json()["choices"]
    assert second.headers["x-dyn-worker"] == first.headers["x-dyn-worker"]
    usage, expected = second.json()["usage"], int(second.headers["x-dyn-expected-cached-tokens"])
    assert usage["prompt_tokens_details"]["cached_tokens"] == expected
    assert expected == (usage["prompt_tokens"] - 1) // 16 * 16


def test_a_forced_tool_call_has_valid_arguments(server):
    with server.openai() as client:
        response = client.chat.completions.parse(
            model="smol",
            messages=[say("user", "A pet?")],
            tools=[openai.pydantic_function_tool(Pet)],
            tool_choice=force_tool("Pet"),
            temperature=0,
            max_tokens=80,
        )
    (call,) = response.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Pet)


def test_ollamas_client_gets_the_files_details_and_a_formatted_response(server):
    schema = Pet.model_json_schema() | {"additionalProperties": False}
    with ollama.Client(server.url, trust_env=False) as client:
        (listed,) = client.list().models
        options = {"temperature": 0, "num_predict": 60}
        response = client.generate("smol", "A pet?", format=schema, options=options)
    details = listed.details
    assert (details.format, details.quantization_level) == ("gguf", "F16")
    assert details.parameter_size == "134.52M"
    assert isinstance(Pet.model_validate_json(response.response), Pet)


def test_a_stream_continues_on_the_other_worker_after_a_crash(server):
    chat = [say("user", "Count from 1 to 40."), say("assistant", "1, 2, 3, 4, 5,")]
    fields = {"temperature": 0, "max_tokens": 60}
    fields |= {"continue_final_message": True, "add_generation_prompt": False}
    with server.stream(chat, **fields) as events:
        start = [next(events) for _ in range(4)]
        server.signal_busy_worker()
        text = join_text([*start, *events])
    assert sum(server.model()["moves"].values()) == 1
    assert text.startswith("".join(f" {number}," for number in range(6, 21)))
