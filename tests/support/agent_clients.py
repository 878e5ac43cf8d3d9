"""Runs real agents through `dyn run --exec`, cut off from the network and the user's settings."""

import base64
import os
import shutil
from pathlib import Path

from tests.support.data import data_file
from tests.support.engines import loopback_only
from tests.support.models import copy_model
from tests.support.network import require
from tests.support.server import DYN, run_dyn

MODEL_NAME = "m"
CONTEXT_LENGTH = 40960  # an agent's first prompt alone has over 10,000 tokens
PIXEL_PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)

_NO_TELEMETRY = {
    "DISABLE_TELEMETRY": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
_CODEX_CONFIG = "check_for_update_on_startup = false\n\n[analytics]\nenabled = false\n"


def find_agent_clients():
    """Return the directory of the `codex` and `claude` that scripts/agent-clients installed."""
    directory = os.environ.get("DYN_TEST_AGENT_CLIENTS")
    require(directory, "DYN_TEST_AGENT_CLIENTS, which scripts/agent-clients prints")
    return directory


def run_agent(folder, command, *flags, clients=None, env=None):
    """Run a shell command beside a `sim` server with Qwen3's template, and return the process.

    The command runs in `folder / "work"`, with `folder / "home"` as its home and `clients` on its
    PATH. Of this process's environment it gets nothing but the PATH to Node.js.
    """
    prefix = loopback_only()
    require(prefix, "network namespaces")
    home, work = folder / "home", folder / "work"
    work.mkdir(exist_ok=True)
    (home / ".codex").mkdir(parents=True, exist_ok=True)
    (home / ".codex/config.toml").write_text(_CODEX_CONFIG)
    model = copy_model(folder / "model", config={"max_position_embeddings": CONTEXT_LENGTH})
    node = shutil.which("node")
    path = [clients, Path(DYN).parent, node and Path(node).parent, os.defpath]
    inherited = [name for name in os.environ if not name.startswith(("DYN_", "COVERAGE_", "HF_"))]
    own = {"HOME": home, "PATH": os.pathsep.join(map(str, filter(None, path))), "LANG": "C.UTF-8"}
    return run_dyn(
        *("run", model, "--backend", "sim", "--step-ms", 0, "--served-model-name", MODEL_NAME),
        *("--chat-template", data_file("chat-templates/qwen3.jinja"), *flags, "--exec", command),
        env=dict.fromkeys(inherited) | _NO_TELEMETRY | own | (env or {}),
        cwd=work,
        prefix=prefix,
    )
