import os
import signal

import hypothesis
import pytest

from tests.support.chats import TOOL_TEMPLATE
from tests.support.models import card_of, model_dir
from tests.support.server import Server

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
# Ended as by Ctrl-C, pytest still tears down the servers that tests share.
signal.signal(signal.SIGTERM, signal.default_int_handler)
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model():
    """A folder with the test model's config and tokenizer."""
    return model_dir()


@pytest.fixture(scope="session")
def card(model):
    return card_of(model)


@pytest.fixture(scope="session")
def start_sim(model):
    return lambda *args, **options: Server(model, "--backend", "sim", *args, **options)


@pytest.fixture(scope="session")
def sim(start_sim):
    """Shared, so tests must leave it serving: two workers of two ranks, with no delays."""
    names = ("--served-model-name", "red", "blue")
    flags = ("--step-ms", 0, "--data-parallel-size", 2, "--max-model-len", 1024)
    with start_sim("--dyn-workers", 2, *names, *flags) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def agent_sim(start_sim):
    """Shared too: one worker, whose template has tools and thinking."""
    flags = ("--step-ms", 0, "--max-model-len", 2048, "--chat-template", TOOL_TEMPLATE)
    with start_sim("--served-model-name", "red", *flags) as server:
        yield server.ready()
