"""Finding a pool's model in a local directory or on the Hugging Face Hub, and reading its card."""

import os
from pathlib import Path

from msgspec.structs import replace

from dyn_cli.config.settings import PoolSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.paths import expand_user_path
from dyn_cli.core.tasks import run_in_thread
from dyn_cli.ipc.control import DownloadResult
from dyn_cli.launcher.models.weight_files import NO_GGUF, DownloadJob
from dyn_cli.launcher.process_manager import ProcessManager
from dyn_cli.processing.model_files import read_model_card
from dyn_cli.processing.task_files import add_model_task


class ModelSource:
    """The files of one pool's model.

    The small files and the weights are fetched separately, so that a bad setting is found before
    the weights are downloaded.
    """

    def __init__(self, pool: PoolSettings, processes: ProcessManager) -> None:
        self._pool = pool
        self._processes = processes

    async def fetch_card(self) -> ModelCard:
        """Fetch the config and tokenizer files, and return the card with the user's overrides."""
        pool = self._pool
        chat_template = None
        if pool.chat_template:
            chat_template = await run_in_thread(_read_chat_template, pool.chat_template)
        model_dir = tokenizer_dir = await self._fetch_small_files(pool.model, pool.revision)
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
        )

    async def fetch_weights(self, card: ModelCard, patterns: tuple[str, ...]) -> None:
        """Download the weights of a Hub model, in the first format of `patterns` that it has."""
        pool = self._pool
        if patterns and not await run_in_thread(find_local_directory, pool.model):
            # A snapshot's directory is named after its commit, so the weights match the card.
            commit = Path(card.model_dir).name
            job = build_download_job(pool, pool.model, commit, patterns)
            await run_download(self._processes, job)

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
    """Run a download in a child process, and return the directory of the snapshot."""
    module = "dyn_cli.launcher.models.download"
    return Path((await processes.run_job("model", module, job, DownloadResult)).directory)


def find_local_directory(name: str) -> Path | None:
    """Return the directory that `name` refers to, or None if it is the name of a Hub model."""
    path = expand_user_path(name)
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's version raises for an overlong name)
        return path.absolute()
    if name.lower().endswith(".gguf"):
        raise ConfigError(f"{name} is a GGUF file. {NO_GGUF}")
    if name.startswith(("/", ".", "~")) or os.path.lexists(path):
        raise ConfigError(
            f"{name} is not a directory. Pass the directory that holds config.json, or the name of "
            "a model on the Hugging Face Hub."
        )
    return None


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
