"""Fetching a model's tokenizer and settings from a worker, for a `dyn frontend`."""

import asyncio
import hashlib
import re

import msgspec
from msgspec.structs import replace

from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import ConfigError, LinkError
from dyn_cli.core.tasks import run_in_thread
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.control import ModelSpec, WorkerUpdate
from dyn_cli.ipc.link import LinkRejected, ModelFiles, ModelFilesRequest, ToFrontend, ToWorker
from dyn_cli.ipc.transport import LinkSettings, connect
from dyn_cli.launcher.admin.run_dir import RunDir
from dyn_cli.launcher.planning.interpreter import Interpreter

SAFE_NAME = re.compile(r"\w[\w.+-]{0,127}", re.ASCII)
"""A name from another host that is safe as a file name, in an HTTP header and in a log."""

_FETCH_TIMEOUT_S = 30


async def fetch_model_from_worker(
    worker: WorkerUpdate, settings: ServerSettings, run_dir: RunDir
) -> ModelSpec:
    """Copy the worker's tokenizer files into `run_dir`, and return a spec that points to them."""
    assert settings.links
    async with asyncio.timeout(_FETCH_TIMEOUT_S):
        received = await _request_model_files(worker.address, settings.links)
    if received.model.card.name != worker.model:
        raise LinkError(f"the worker at its address serves {received.model.card.name!r}")
    return await run_in_thread(_store_model, received, settings, run_dir)


async def _request_model_files(address: str, links: LinkSettings) -> ModelFiles:
    link: MessageChannel[ToFrontend, ToWorker] = MessageChannel(
        *await connect(address, links), ToFrontend
    )
    link.send(ModelFilesRequest())
    try:
        while True:
            reply = await link.receive()
            if isinstance(reply, ModelFiles):
                return reply
            if isinstance(reply, LinkRejected):
                raise reply.to_error()
    finally:
        await link.close()


def _store_model(received: ModelFiles, settings: ServerSettings, run_dir: RunDir) -> ModelSpec:
    """Write the files, and adapt the worker's spec to this host.

    A worker must never choose code to run here. So Python files are dropped, and the interpreter
    and any custom preprocessor come from this frontend's own settings.
    """
    model, options = received.model, settings.resolved
    if model.preprocessor.factory != options["dyn-preprocessor"].value:
        raise ConfigError(
            "its --dyn-preprocessor differs from this frontend's. Give both the same value"
        )
    files = {
        name: data
        for name, data in sorted(received.files.items())
        if SAFE_NAME.fullmatch(name) and not name.endswith(".py")
    }
    # The name comes from the content, so that fetching a model again makes no further copy.
    digest = hashlib.sha256(msgspec.msgpack.encode(files)).hexdigest()
    directory = str(run_dir.create_scratch_dir(f"model-{digest[:16]}", files))
    card = replace(
        model.card, model_dir=directory, tokenizer_dir=directory, trust_remote_code=False
    )
    helpers = model.helpers
    if helpers:
        helpers = replace(
            helpers,
            job=replace(helpers.job, card=card, preprocessor=model.preprocessor),
            python=Interpreter.find(options["dyn-python"].value).path,
            count=options["dyn-preprocessor-helpers"].value,
        )
    return replace(model, card=card, helpers=helpers)
