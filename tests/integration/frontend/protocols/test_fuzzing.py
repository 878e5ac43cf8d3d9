"""Random requests to every route give no 500, hang nothing and end no process.

The fields and their types come from the routes' own schemas. A value is of the right type, or is
any JSON that is made of the words which the APIs know. FUZZ_EXAMPLES makes a run longer.
"""

import json
import os
import re
from pathlib import Path
from urllib.parse import quote, urlencode

import msgspec.inspect as schema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dyn_cli.core.request import Sampling
from dyn_cli.frontend import app, protocols
from dyn_cli.frontend.protocols.admin import routes as admin
from dyn_cli.frontend.protocols.anthropic.request import MessagesBody
from dyn_cli.frontend.protocols.lmi.request import LmiPayload, _LmiParameters
from dyn_cli.frontend.protocols.ollama import request as ollama
from dyn_cli.frontend.protocols.ollama.options import OPTION_NAMES
from dyn_cli.frontend.protocols.openai.request import ChatBody, CompletionBody
from dyn_cli.frontend.protocols.pooling import request as pooling
from dyn_cli.frontend.protocols.responses.request import ResponsesBody
from tests.support.conversations import CHAT, MESSAGES, OLLAMA_CHAT, RESPONSES
from tests.support.media import encode_audio
from tests.support.models import EMBEDDER, RERANKER, WHISPER, download_model
from tests.support.server import Server

SILENCE = encode_audio(np.zeros(2000, "h"))
EXAMPLES = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "60")))
SOURCE = "".join(path.read_text() for path in sorted(Path(protocols.__path__[0]).rglob("*.py")))
WORDS = st.sampled_from(sorted(set(re.findall(r'"([a-z][a-z_]{1,30})"', SOURCE))))
TEXTS = WORDS | st.text(max_size=8) | st.sampled_from(["<|im_end|>", "<think>", "{", "(", "red"])
INTEGERS = st.integers(-2, 20) | st.sampled_from([2**31, 2**63, -(2**63), 2**70, 49152])
NUMBERS = st.floats(-2, 2) | st.sampled_from([1e-300, 1e300])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | INTEGERS | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


def build_values(kind):
    """Return a strategy for JSON of a msgspec type."""
    match kind:
        case schema.StructType(fields=fields):
            values = {field.encode_name: build_values(field.type) for field in fields}
            required = {f.encode_name: values.pop(f.encode_name) for f in fields if f.required}
            return st.fixed_dictionaries(required, optional=values)
        case schema.UnionType(types=types):
            return st.one_of(*map(build_values, types))
        case schema.ListType(item_type=item) | schema.VarTupleType(item_type=item):
            return st.lists(build_values(item), max_size=3)
        case schema.DictType(value_type=value):
            return st.dictionaries(WORDS | INTEGERS.map(str), build_values(value), max_size=3)
        case schema.LiteralType(values=values):
            return st.sampled_from(values)
    simple = {
        schema.BoolType: st.booleans(),
        schema.IntType: INTEGERS,
        schema.FloatType: NUMBERS,
        schema.StrType: TEXTS,
    }
    return simple.get(type(kind), ANY_JSON)


def build_fields(*structs):
    """Return a strategy for a few fields of these structs."""
    fields = [field for struct in structs for field in schema.type_info(struct).fields]
    pairs = [st.tuples(st.just(f.encode_name), build_values(f.type)) for f in fields]
    return st.lists(st.one_of(*pairs) | st.tuples(WORDS, ANY_JSON), max_size=4).map(dict)


@st.composite
def mutate(draw, value):
    """Return `value` with one part replaced, removed or added, at any depth."""
    if not (isinstance(value, dict | list) and value and draw(st.integers(0, 5))):
        return draw(ANY_JSON)
    changed = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    action = draw(st.sampled_from(["descend"] * 6 + ["remove", "add"]))
    if action == "descend":
        changed[key] = draw(mutate(value[key]))
    elif action == "remove":
        del changed[key]
    elif isinstance(value, dict):
        changed[draw(WORDS)] = draw(ANY_JSON)
    else:
        changed.append(value[key])
    return changed


def build_bodies(valid, *structs):
    with_fields = build_fields(*structs, Sampling).map(lambda fields: valid | fields)
    return with_fields | mutate(valid) | with_fields.flatmap(mutate)


CHATS, PROMPTS = build_bodies(CHAT, ChatBody), build_bodies({"prompt": "a"}, CompletionBody)
MESSAGE_BODIES = build_bodies(MESSAGES, MessagesBody)
RESPONSE_BODIES = build_bodies(RESPONSES, ResponsesBody)
PAYLOADS = build_bodies({"inputs": "a"}, LmiPayload) | build_fields(_LmiParameters, Sampling).map(
    lambda parameters: {"inputs": "a", "parameters": parameters}
)
OLLAMA_OPTIONS = st.dictionaries(
    st.sampled_from([*OPTION_NAMES.values(), "num_ctx", "repeat_last_n"]), ANY_JSON, max_size=2
)
ANY_BODY = CHATS | PROMPTS | MESSAGE_BODIES | RESPONSE_BODIES | PAYLOADS
BODIES = {
    "/v1/chat/completions": CHATS,
    "/v1/completions": PROMPTS,
    "/v1/responses": RESPONSE_BODIES,
    "/v1/responses/input_tokens": RESPONSE_BODIES,
    "/v1/responses/compact": RESPONSE_BODIES,
    "/v1/messages": MESSAGE_BODIES,
    "/v1/messages/count_tokens": MESSAGE_BODIES,
    "/invocations": PAYLOADS | CHATS,
    "/predictions/red": PAYLOADS,
    "/api/chat": build_bodies(OLLAMA_CHAT, ollama.OllamaChatBody),
    "/api/generate": build_bodies({"prompt": "a"}, ollama.OllamaGenerateBody)
    | OLLAMA_OPTIONS.map(lambda options: {"prompt": "a", "options": options}),
    "/api/show": mutate({"model": "red", "verbose": False}),
    "/tokenize": CHATS | PROMPTS,
    "/detokenize": mutate({"tokens": [1, 2], "model": "red"}),
    "/dyn/explain": ANY_BODY
    | st.one_of(
        st.fixed_dictionaries({"earlier": st.just(valid), "later": mutate(valid)})
        for valid in (CHAT, MESSAGES, RESPONSES)
    ),
}
TASK_BODIES = {
    "/v1/embeddings": build_bodies({"input": ["a"]}, pooling.EmbeddingsBody),
    "/api/embed": build_bodies({"input": ["a"]}, ollama.OllamaEmbedBody),
    "/api/embeddings": build_bodies({"prompt": "a"}, ollama.OllamaEmbedBody),
    "/classify": build_bodies({"input": ["a"]}, pooling.ClassifyBody),
    "/rerank": build_bodies({"query": "a", "documents": ["b"]}, pooling.RerankBody),
    "/score": build_bodies({"text_1": "a", "text_2": ["b"]}, pooling.ScoreBody),
}
ADMIN_BODIES = {
    "/v1/load_lora_adapter": build_bodies(
        {"lora_name": "a", "lora_path": "b"}, admin.LoadAdapterBody
    ),
    "/v1/unload_lora_adapter": build_bodies({"lora_name": "a"}, admin.UnloadAdapterBody),
    "/update_weights_from_disk": build_bodies({"model_path": "b"}, admin.UpdateWeightsBody),
}
SAME_HANDLERS = ("/v1/rerank", "/v2/rerank", "/v1/score")
AUDIO_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
ROUTES = re.findall(r'route\("([A-Z ]+)", "([^"]+)"', Path(app.__file__).read_text())


@pytest.fixture(scope="module")
def server(agent_sim):
    def list_pids():
        status = agent_sim.http.get("/dyn/status").json()
        return [process["pid"] for process in status["frontends"] + status["workers"]]

    pids, log_length = list_pids(), len(agent_sim.log)
    yield agent_sim
    assert list_pids() == pids
    assert "Traceback" not in agent_sim.log[log_length:]


def test_every_route_that_takes_a_body_is_fuzzed():
    posted = {path.replace("{name:path}", "red") for methods, path in ROUTES if methods == "POST"}
    posted.remove("/reset_prefix_cache")  # It reads no body.
    assert posted == {*BODIES, *TASK_BODIES, *ADMIN_BODIES, *SAME_HANDLERS, *AUDIO_ROUTES}


@pytest.fixture(scope="module")
def admin_server(start_sim, tmp_path_factory):
    with start_sim("--dyn-admin-key", "key", cwd=tmp_path_factory.mktemp("empty")) as running:
        running.ready().http.headers["Authorization"] = "Bearer key"
        yield running
        assert "Traceback" not in running.log


@pytest.mark.parametrize("route", ADMIN_BODIES)
@EXAMPLES
@given(data=st.data())
def test_no_admin_body_gives_a_server_error(admin_server, route, data):
    assert admin_server.http.post(route, json=data.draw(ADMIN_BODIES[route])).status_code < 500


@pytest.fixture(scope="module")
def task_server(tmp_path_factory):
    models = (download_model(name, weights=False) for name in (EMBEDDER, RERANKER, WHISPER))
    pools = [{"model": str(model), "name": f"p{n}"} for n, model in enumerate(models)]
    config = tmp_path_factory.mktemp("config") / "dyn.yaml"
    config.write_text(json.dumps({"backend": "sim", "step-ms": 0, "pools": pools}))
    with Server("--config", config) as running:
        yield running.ready()
        assert "Traceback" not in running.log


@pytest.mark.parametrize("route", TASK_BODIES)
@EXAMPLES
@given(data=st.data())
def test_no_pooling_body_gives_a_server_error(task_server, route, data):
    assert task_server.http.post(route, json=data.draw(TASK_BODIES[route])).status_code < 500


@EXAMPLES
@given(
    route=st.sampled_from(AUDIO_ROUTES),
    file=st.just(SILENCE) | st.binary().map(lambda rest: SILENCE[:30] + rest),
    fields=st.dictionaries(WORDS, TEXTS | INTEGERS.map(str), max_size=2),
)
def test_no_audio_form_gives_a_server_error(task_server, route, file, fields):
    assert task_server.http.post(route, files={"file": file}, data=fields).status_code < 500


@pytest.mark.parametrize("route", BODIES)
@EXAMPLES
@given(data=st.data())
def test_no_body_gives_a_server_error(server, route, data):
    response = server.http.post(route, json=data.draw(BODIES[route]), timeout=60)
    assert response.status_code < 500, response.text
    assert '"server_error"' not in response.text


@EXAMPLES
@given(
    route=st.sampled_from(ROUTES),
    method=st.sampled_from(["GET", "GET", "DELETE", "POST", "HEAD", "PUT"]),
    name=TEXTS,
    query=st.dictionaries(st.sampled_from(["model", "limit", "after", "order"]) | WORDS, TEXTS),
)
def test_no_url_gives_a_server_error(server, route, method, name, query):
    path = re.sub(r"\{.*\}", lambda _: quote(name, safe=""), route[1])
    assert server.http.request(method, f"{path}?{urlencode(query)}", timeout=60).status_code < 500
