"""/invocations, as SageMaker's clients call it."""

import json

import pytest

from tests.support.chats import script
from tests.support.server import HELLO, Server, read_events


def invoke(server, inputs="Once", reply=None, stream=None, step=1, **parameters):
    body = {"inputs": inputs, "parameters": parameters, "stream": stream}
    body |= {} if reply is None else script(reply, tokens_per_step=step)
    return server.http.post("/invocations", json=body)


def read_json_lines(response):
    assert response.headers["content-type"] == "application/jsonlines"
    return [json.loads(line) for line in response.text.splitlines()]


def test_the_default_response_is_the_text_of_thirty_tokens(sim):
    body = invoke(sim).json()
    assert list(body) == ["generated_text"]
    assert len(body["generated_text"].split()) == 30


def test_ping_takes_get_and_post(sim):
    assert sim.http.get("/ping").status_code == sim.http.post("/ping").status_code == 200


def test_predictions_takes_the_model_from_its_path(sim):
    assert sim.http.post("/predictions/blue", json={"inputs": "Once"}).json() == invoke(sim).json()


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize(
    ("parameters", "text", "reason"),
    [
        ({}, " a 雪 END b", "eos_token"),
        ({"stop_sequences": ["END"]}, " a 雪 ", "stop_sequence"),
        ({"max_new_tokens": 1}, " a", "length"),
    ],
)
def test_details_and_the_stream_agree(sim, parameters, text, reason, step):
    asked = {"reply": " a 雪 END b", "step": step, "details": True, "return_full_text": True}
    body = invoke(sim, **asked, **parameters).json()
    tokens = body["details"].pop("tokens")
    assert body == {
        "generated_text": f"Once{text}",
        "details": {"finish_reason": reason, "generated_tokens": len(tokens), "inputs": "Once"},
    }
    assert "".join(token["text"] for token in tokens) == text
    assert all(set(token) == {"id", "text", "log_prob"} for token in tokens)
    *lines, last = read_json_lines(invoke(sim, stream=True, **asked, **parameters))
    assert lines == [{"token": token} for token in tokens[:-1]]
    assert last == {"token": tokens[-1], **body}


def test_details_list_the_prompts_tokens_the_top_tokens_and_further_sequences(sim):
    asked = {"decoder_input_details": True, "top_n_tokens": 2, "n": 2, "max_new_tokens": 2}
    details = invoke(sim, "Once upon", **asked).json()["details"]
    assert [(t["text"], t["log_prob"] is None) for t in details["prefill"]] == [
        ("Once", True),
        (" upon", False),
    ]
    assert len(details["tokens"][0]["top_tokens"]) == 2
    assert [other["generated_tokens"] for other in details["best_of_sequences"]] == [2]


@pytest.mark.parametrize("step", [1, 2, 50])
def test_each_tokens_text_does_not_depend_on_the_size_of_a_step(sim, step):
    tokens = invoke(sim, reply="a 雪b🦊 c", step=step, details=True).json()["details"]["tokens"]
    assert [token["text"] for token in tokens if token["text"]] == ["a", " 雪", "b", "🦊", " c"]


def test_a_list_of_inputs_gets_a_list_of_results(sim):
    assert invoke(sim, ["a", "b"]).json() == [invoke(sim, text).json() for text in "ab"]


def test_tgis_grammar_parameter_constrains_the_text(sim):
    grammar = {"type": "regex", "value": "[ab]!"}
    assert invoke(sim, grammar=grammar).json()["generated_text"] in ("a!", "b!")


@pytest.mark.parametrize(
    "content", [b"{", b"{}", b'{"inputs": 1}', b'{"inputs": "a", "parameters": []}']
)
def test_a_malformed_payload_is_a_424(sim, content):
    response = sim.http.post("/invocations", content=content)
    assert (response.status_code, response.json()["code"], set(response.json())) == (
        424,
        424,
        {"error", "code"},
    )


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"best_of": 2}, "best_of"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
    ],
)
def test_a_bad_parameter_is_rejected_by_name(sim, parameters, named):
    response = invoke(sim, stream=True, **parameters)
    body = response.json()
    assert (response.status_code, body["generated_text"], body["details"]["finish_reason"]) == (
        400,
        "",
        "error",
    )
    assert body["error"].startswith(named)


def test_chat_and_completion_bodies_get_openais_responses(sim):
    def post(**body):
        return sim.http.post("/invocations", json=body | script("Yes."))

    assert post(messages=HELLO).json()["choices"][0]["message"]["content"] == "Yes."
    assert post(prompt="Hi").json()["choices"][0]["text"] == "Yes."
    chunks = read_json_lines(post(messages=HELLO, stream=True))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "Yes."
    assert post(messages=[]).json()["error"]["param"] == "messages"


@pytest.mark.slow
def test_serving_properties_can_turn_on_tgis_format(model, tmp_path):
    config = tmp_path / "serving.properties"
    config.write_text(
        f"engine=Python\noption.model_id={model}\noption.rolling_batch=vllm\n"
        "option.tensor_parallel_degree=max\noption.max_rolling_batch_size=4\noption.tgi_compat=true"
    )
    with Server("--config", config, "--backend", "sim", "--step-ms", 0) as server:
        (body,) = invoke(server.ready(), reply="a b").json()
        first, last = read_events(invoke(server, reply="a b", stream=True))
    assert (body["generated_text"], body["details"]["generated_tokens"]) == ("a b", 2)
    assert set(first["token"]) == {"id", "text", "logprob", "special"}
    assert (first["generated_text"], last["generated_text"]) == (None, "a b")
