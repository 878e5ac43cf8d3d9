"""Gets a model's tokenizer and settings from a worker, for a frontend that has neither."""

import asyncio
import re
import tempfile
from pathlib import Path

from msgspec.structs import replace

from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import ConfigError, LinkError
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.control import ModelSpec, WorkerUpdate
from dyn_cli.ipc.link import LinkRejected, ModelFiles, ModelFilesRequest, ToFrontend, ToWorker
from dyn_cli.ipc.transport import LinkSettings, connect
from dyn_cli.launcher.planning.interpreter import Interpreter

PLAIN_NAME = re.compile(r"\w[\w.+-]{0,127}", re.ASCII)
_FETCH_S = 30


async def fetch_model_from_worker(
    worker: WorkerUpdate, settings: ServerSettings, run_folder: Path
) -> ModelSpec:
    assert settings.cluster
    async with asyncio.timeout(_FETCH_S):
        sent = await _fetch(worker.address, settings.cluster.links)
    if sent.model.card.name != worker.model:
        raise LinkError(f"it serves {sent.model.card.name!r}")
    return await asyncio.to_thread(_settle, sent, settings, run_folder)


async def _fetch(address: str, links: LinkSettings) -> ModelFiles:
    link: MessageChannel[ToFrontend, ToWorker] = MessageChannel(
        *await connect(address, links), ToFrontend
    )
    link.send(ModelFilesRequest())
    try:
        while not isinstance(reply := await link.receive(), ModelFiles):
            if isinstance(reply, LinkRejected):
                raise reply.error()
        return reply
    finally:
        await link.close()


def _settle(sent: ModelFiles, settings: ServerSettings, run_folder: Path) -> ModelSpec:
    """The worker's plan, with this host's folders. A worker never picks code to run here."""
    model, own = sent.model, {name: s.value for name, s in settings.resolved.items()}
    if model.preprocessor.factory != own["dyn-preprocessor"]:
        raise ConfigError("its --dyn-preprocessor is not this frontend's. Give both the same")
    folder = tempfile.mkdtemp(prefix="model-", dir=run_folder)
    for name, data in sent.files.items():
        if PLAIN_NAME.fullmatch(name) and not name.endswith(".py"):
            Path(folder, name).write_bytes(data)
    card = replace(model.card, model_dir=folder, tokenizer_dir=folder, trust_remote_code=False)
    if helpers := model.helpers:
        helpers = replace(
            helpers,
            job=replace(helpers.job, card=card, stage=model.preprocessor),
            python=Interpreter.find(own["dyn-python"]).path,
            count=own["dyn-preprocessor-helpers"],
        )
    return replace(model, card=card, helpers=helpers)
