"""Describes the engine of a pool that has no worker, so that its requests can be validated."""

import sys
from pathlib import Path

from dyn_cli.core.engine import EngineInfo
from dyn_cli.launcher.planning.pools import PreparedPool
from dyn_cli.processing.model_files import read_config

_UNKNOWN_CONTEXT_LENGTH = 2**20


def guess_engine_info(pool: PreparedPool) -> EngineInfo:
    """Return what the model's files and the backend promise, for a pool that has never run.

    The real context may be shorter. A request's length is checked again when it gets a worker.
    """
    card, backend = pool.card, pool.plan.backend
    config = read_config(Path(card.model_dir))
    config |= config.get("text_config") or {}
    context_length = card.pooling.max_tokens or card.context_length or _UNKNOWN_CONTEXT_LENGTH
    return EngineInfo(
        backend=backend.name,
        version="",
        context_length=context_length,
        vocab_size=config.get("vocab_size") or 2**32 - 1,
        adapters=pool.probe.adapters,
        refusals=backend.features.refusals(),
        takes_backend_options=backend.name == "sim",
        task=pool.task,
        media={kind: sys.maxsize for kind in card.media if kind in backend.features.honoured},
    )
