"""Optional abilities of engines and postprocessors, as plug-ins provide them."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from dyn_cli.api import (
    ConfigError,
    Delta,
    EngineInfo,
    Request,
    Sampling,
    ToolCallDelta,
    default_postprocessor,
)
from dyn_cli.worker.handles import EngineHandle, PostprocessorHandle

INFO = EngineInfo(backend="b", version="1", context_length=99, vocab_size=9)
REQUEST = Request(id="r", token_ids=[5], sampling=Sampling(max_tokens=9))
with_and_without_validation = pytest.mark.parametrize("validate", [False, True])


class MinimalEngine:
    info = INFO
    generate = run = load = close = None


class CapableEngine(MinimalEngine):
    async def warm_up(self):
        self.info = replace(INFO, block_size=64)

    def metrics(self):
        return ["family"]


class Proxy:
    """Forwards every attribute that it lacks, as a plug-in's wrapper might."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        return getattr(self._target, name)


@with_and_without_validation
async def test_an_engine_needs_no_optional_method(validate):
    engine = EngineHandle(MinimalEngine(), validate=validate)
    await engine.warm_up()
    assert (engine.info, list(engine.collect_metrics())) == (INFO, [])


@with_and_without_validation
async def test_the_info_reflects_what_the_engine_learned_while_warming_up(validate):
    engine = EngineHandle(CapableEngine(), validate=validate)
    await engine.warm_up()
    assert engine.info.block_size == 64


@with_and_without_validation
def test_an_ability_is_found_through_getattr(validate):
    assert EngineHandle(Proxy(CapableEngine()), validate=validate).collect_metrics() == ["family"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"block_size": 0}, "block_size"), ({"refusals": {"stop": ""}}, "refusals lists stop")],
)
def test_a_plugins_invalid_info_is_a_config_error(changes, message):
    plugin = MinimalEngine()
    plugin.info = replace(INFO, **changes)
    with pytest.raises(ConfigError, match=message):
        _ = EngineHandle(plugin, validate=True).info


@with_and_without_validation
def test_reasoning_markers_are_optional(validate):
    plugin = SimpleNamespace(reasoning_markers=lambda: ("<a>", "</a>"))
    assert PostprocessorHandle(plugin, validate=validate).get_reasoning_markers() == ("<a>", "</a>")
    assert PostprocessorHandle(SimpleNamespace(), validate=validate).get_reasoning_markers() is None


@with_and_without_validation
def test_a_wrapper_around_dyns_own_stream_is_not_bypassed(card, validate):
    class Redacting(Proxy):
        def push(self, token_ids, finish):
            return replace(self._target.push(token_ids, finish), content="***")

    inner = default_postprocessor(card)
    plugin = SimpleNamespace(begin=lambda request: Redacting(inner.begin(request)))
    stream = PostprocessorHandle(plugin, validate=validate).begin(REQUEST)
    assert stream.push_ordered([500], None) == [Delta([500], "***")]


def begin_plugin_that_returns(delta):
    plugin = SimpleNamespace(begin=lambda _: SimpleNamespace(push=lambda *_: delta))
    return PostprocessorHandle(plugin, validate=True).begin(REQUEST)


def test_a_users_delta_gets_the_steps_tokens_and_finish_reason_by_default():
    stream = begin_plugin_that_returns(Delta([], "a"))
    assert stream.push_ordered([7], "length") == [Delta([7], "a", "length")]


@pytest.mark.parametrize(
    ("delta", "message"),
    [("text", "valid Delta"), (Delta([], tool_calls=[ToolCallDelta(0)]), "needs a name")],
)
def test_a_users_invalid_delta_is_rejected(delta, message):
    with pytest.raises(TypeError, match=message):
        begin_plugin_that_returns(delta).push_ordered([7], None)
