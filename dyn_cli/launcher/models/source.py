"""Finding a pool's model in a local directory or on the Hugging Face Hub, and reading its card."""

import glob
import hashlib
import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from dyn_cli.config.settings import PoolSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import GgufFile, ModelCard
from dyn_cli.core.paths import expand_user_path
from dyn_cli.core.tasks import run_in_thread
from dyn_cli.ipc.control import DownloadResult
from dyn_cli.launcher.admin.run_dir import RunDir
from dyn_cli.launcher.models.gguf_names import (
    is_gguf_model,
    list_gguf_stems,
    parse_hub_gguf,
)
from dyn_cli.launcher.models.weight_files import DownloadJob
from dyn_cli.launcher.process_manager import ProcessManager
from dyn_cli.processing.gguf.conversion import convert_metadata
from dyn_cli.processing.model_files import read_model_card
from dyn_cli.processing.task_files import add_model_task


class ModelSource:
    """The files of one pool's model.

    The small files and the weights are fetched separately, so that a bad setting is found before
    the weights are downloaded. A GGUF model has both in one file.
    """

    def __init__(self, pool: PoolSettings, processes: ProcessManager) -> None:
        self._pool = pool
        self._processes = processes

    async def fetch_card(self, run_dir: RunDir) -> ModelCard:
        """Fetch the config and tokenizer files, and return the card with the user's overrides.

        For a GGUF model, those files are made from its metadata, and kept in `run_dir`.
        """
        pool = self._pool
        chat_template = None
        if pool.chat_template:
            chat_template = await run_in_thread(_read_chat_template, pool.chat_template)
        gguf = None
        if await run_in_thread(is_gguf_model, pool.model):
            gguf, model_dir = await self._fetch_gguf(run_dir)
        else:
            model_dir = await self._fetch_small_files(pool.model, pool.revision)
        tokenizer_dir = model_dir
        if pool.tokenizer or pool.tokenizer_revision:
            tokenizer = pool.tokenizer or pool.model
            tokenizer_dir = await self._fetch_small_files(tokenizer, pool.tokenizer_revision)
        card = await run_in_thread(
            read_model_card,
            names=pool.names,
            model_dir=model_dir,
            tokenizer_dir=tokenizer_dir,
            chat_template=chat_template,
            template_kwargs=pool.template_kwargs,
            generation_config=pool.generation_config,
            generation_overrides=pool.generation_overrides,
            preferred_sampling=pool.preferred_sampling,
        )
        card = await run_in_thread(add_model_task, card)
        if pool.chat_template_name:
            card = _select_named_template(card, pool.chat_template_name)
        return replace(
            card,
            tokenizer_mode=pool.tokenizer_mode,
            trust_remote_code=pool.trust_remote_code,
            content_format=pool.content_format,
            allow_control_tokens=pool.allow_control_tokens,
            max_logprobs=pool.max_logprobs,
            gguf=gguf,
        )

    async def fetch_weights(self, card: ModelCard, patterns: tuple[str, ...]) -> None:
        """Download the weights of a Hub model, in the first format of `patterns` that it has."""
        pool = self._pool
        if patterns and not card.gguf and not await run_in_thread(find_local_directory, pool.model):
            # A snapshot's directory is named after its commit, so the weights match the card.
            commit = Path(card.model_dir).name
            job = build_download_job(pool, pool.model, commit, patterns)
            await run_download(self._processes, job)

    async def _fetch_gguf(self, run_dir: RunDir) -> tuple[GgufFile, Path]:
        """Return the model's GGUF file, and a directory with its converted metadata."""
        pool, on_hub = self._pool, parse_hub_gguf(self._pool.model)
        if pool.tokenizer_revision and not pool.tokenizer:
            raise ConfigError(
                "A GGUF file holds its own tokenizer, so --tokenizer-revision needs --tokenizer."
            )
        if on_hub:
            job = build_download_job(pool, on_hub.repo, pool.revision)
            path = await run_download(self._processes, replace(job, gguf_tag=on_hub.tag))
        elif pool.revision:
            raise ConfigError(
                f"{pool.model} is a local file, so it has no revision. Remove the revision flag."
            )
        else:
            path = expand_user_path(pool.model).absolute()
        converted = await run_in_thread(convert_metadata, path, with_tokenizer=not pool.tokenizer)
        # The name comes from the content, so that a reload of the same model makes no further copy.
        digest = hashlib.sha256(msgspec.msgpack.encode(converted)).hexdigest()
        # Not on a thread, which would go on writing while a cancelled launch removes `run_dir`.
        return converted.gguf, run_dir.create_scratch_dir(f"gguf-{digest[:16]}", converted.files)

    async def _fetch_small_files(self, name: str, revision: str | None) -> Path:
        directory = await run_in_thread(find_local_directory, name)
        if directory is None:
            return await run_download(
                self._processes, build_download_job(self._pool, name, revision)
            )
        if revision:
            raise ConfigError(
                f"{name} is a local directory, so it has no revision. Remove the revision flag."
            )
        if name == self._pool.model:
            await run_in_thread(_reject_gguf_directory, directory)
        return directory


def build_download_job(
    pool: PoolSettings, repo: str, revision: str | None, weights: tuple[str, ...] = ()
) -> DownloadJob:
    """Return a job that downloads `repo` with the pool's cache directory and token."""
    return DownloadJob(
        repo=repo,
        revision=revision,
        cache_dir=pool.download_dir,
        with_code=pool.trust_remote_code,
        weights=weights,
        token=pool.hf_token,
    )


async def run_download(processes: ProcessManager, job: DownloadJob) -> Path:
    """Run a download in a child process, and return the snapshot's directory or the GGUF file."""
    module = "dyn_cli.launcher.models.download"
    return Path((await processes.run_job("model", module, job, DownloadResult)).directory)


def find_local_directory(name: str) -> Path | None:
    """Return the directory that `name` refers to, or None if it is the name of a Hub model."""
    path = expand_user_path(name)
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's version raises for an overlong name)
        return path.absolute()
    if is_gguf_model(name):  # `fetch_card` has dealt with MODEL, so this is the tokenizer
        raise ConfigError(
            f"{name} is a GGUF model, which can only be MODEL. For --tokenizer, pass a directory "
            "or a repository that has tokenizer.json."
        )
    if name.startswith(("/", ".", "~")) or os.path.lexists(path):
        raise ConfigError(
            f"{name} is not a directory. Pass the directory that holds config.json, a file whose "
            "name ends in .gguf, or the name of a model on the Hugging Face Hub."
        )
    return None


def _reject_gguf_directory(directory: Path) -> None:
    stems = list_gguf_stems(path.name for path in directory.glob("*.gguf"))
    if stems and not (directory / "config.json").exists():
        example = min(directory.glob(f"{glob.escape(stems[0])}*.gguf"))
        raise ConfigError(f"{directory} holds GGUF files. Pass one of them, such as {example}.")


def _select_named_template(card: ModelCard, name: str) -> ModelCard:
    if name not in card.chat_templates:
        raise ConfigError(
            f"--hf-chat-template-name: {card.name} has no chat template named {name!r}. Its "
            f"templates are: {', '.join(card.chat_templates) or 'none'}."
        )
    templates = {"default": card.chat_templates[name]}
    return replace(card, chat_templates=templates, has_custom_template=True)


def _read_chat_template(given: str) -> str:
    """Return the template for `--chat-template`, which is a file's path or the template itself."""
    if "{{" in given or "{%" in given:
        return given
    try:
        return expand_user_path(given).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"--chat-template: cannot read {given}: {getattr(error, 'strerror', error)}. "
            "Pass a UTF-8 Jinja file, or the template itself."
        ) from error
