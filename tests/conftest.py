import os
import signal

import hypothesis
import pytest

from tests.support.chats import TOOL_TEMPLATE
from tests.support.models import model_dir, read_card
from tests.support.server import Server

pytest.register_assert_rewrite("tests.support.request_fields", "tests.support.constraints")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
# Treat SIGTERM like Ctrl-C, so that pytest still stops the servers that tests share.
signal.signal(signal.SIGTERM, signal.default_int_handler)
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tell pytest-xdist which tests must run in one process.

    The tests of vLLM and SGLang stay together, so that only one of those engines runs at a time,
    and they start first because they take the longest. The other tests of each file stay together
    too, so that their servers start once.
    """
    for item in items:
        group = "engines" if _runs_large_engine(item) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: not _runs_large_engine(item))


def _runs_large_engine(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    is_embedded = {item.path.parent.name, params.get("backend")} & {"llamacpp", "transformers"}
    return item.get_closest_marker("engine") and not is_embedded


@pytest.fixture(scope="session")
def model():
    """A directory with the test model's config and tokenizer."""
    return model_dir()


@pytest.fixture(scope="session")
def card(model):
    return read_card(model)


@pytest.fixture(scope="session")
def start_sim(model):
    return lambda *args, **options: Server(model, "--backend", "sim", *args, **options)


@pytest.fixture(scope="session")
def sim(start_sim):
    """A shared server with two workers of two ranks each. Tests must leave it serving."""
    names = ("--served-model-name", "red", "blue")
    flags = ("--step-ms", 0, "--data-parallel-size", 2, "--max-model-len", 1024)
    with start_sim("--dyn-workers", 2, *names, *flags) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def agent_sim(start_sim):
    """A shared server with one worker, whose chat template supports tools and reasoning."""
    flags = ("--step-ms", 0, "--max-model-len", 2048, "--chat-template", TOOL_TEMPLATE)
    with start_sim("--served-model-name", "red", *flags) as server:
        yield server.ready()
