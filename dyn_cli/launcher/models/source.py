"""Brings a pool's model onto this machine, and resolves its card."""

import os
from pathlib import Path

from msgspec.structs import replace

from dyn_cli.config.settings import PoolSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.paths import expand_user_path
from dyn_cli.ipc.control import DownloadResult
from dyn_cli.launcher.models.download_job import NO_GGUF, FetchJob
from dyn_cli.launcher.process_manager import ProcessManager
from dyn_cli.processing.model_files import read_model_card


class ModelSource:
    """The small files come first, so that a bad setting costs no download of weights."""

    def __init__(self, pool: PoolSettings, children: ProcessManager) -> None:
        self._pool = pool
        self._children = children

    async def card(self) -> ModelCard:
        pool = self._pool
        chat_template = _chat_template(pool.chat_template) if pool.chat_template else None
        model_dir = tokenizer_dir = await self._folder(pool.model, pool.revision)
        if pool.tokenizer or pool.tokenizer_revision:
            tokenizer = pool.tokenizer or pool.model
            tokenizer_dir = await self._folder(tokenizer, pool.tokenizer_revision)
        card = read_model_card(
            names=pool.names,
            model_dir=model_dir,
            tokenizer_dir=tokenizer_dir,
            chat_template=chat_template,
            template_kwargs=pool.template_kwargs,
            generation_config=pool.generation_config,
            generation_overrides=pool.generation_overrides,
            preferred_sampling=pool.preferred_sampling,
        )
        if pool.chat_template_name:
            card = _with_named_template(card, pool.chat_template_name)
        return replace(
            card,
            tokenizer_mode=pool.tokenizer_mode,
            trust_remote_code=pool.trust_remote_code,
            content_format=pool.content_format,
            max_logprobs=pool.max_logprobs,
        )

    async def fetch_weights(self, card: ModelCard, patterns: tuple[str, ...]) -> None:
        if patterns and not local_folder(self._pool.model):
            # A snapshot's folder is named for its commit, so the weights match the card.
            await self._download(self._pool.model, Path(card.model_dir).name, patterns)

    async def _folder(self, name: str, revision: str | None) -> Path:
        if (folder := local_folder(name)) is None:
            return await self._download(name, revision)
        if revision:
            raise ConfigError(f"{name} is a folder, so it has no revision. Leave that flag out.")
        return folder

    async def _download(
        self, repo: str, revision: str | None, weights: tuple[str, ...] = ()
    ) -> Path:
        job = FetchJob(
            repo=repo,
            revision=revision,
            cache_dir=self._pool.download_dir,
            with_code=self._pool.trust_remote_code,
            weights=weights,
            token=self._pool.hf_token,
        )
        return Path(
            (
                await self._children.ask(
                    "model", "dyn_cli.launcher.models.download", job, DownloadResult
                )
            ).directory
        )


def local_folder(name: str) -> Path | None:
    """None for a name on the hub."""
    path = expand_user_path(name)
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises for an overlong name)
        return path.absolute()
    if name.lower().endswith(".gguf"):
        raise ConfigError(f"{name} is a GGUF file. {NO_GGUF}")
    if name.startswith(("/", ".", "~")) or os.path.lexists(path):
        raise ConfigError(
            f"{name} is not a folder. Pass the folder that holds config.json, or a model's name."
        )
    return None


def _with_named_template(card: ModelCard, name: str) -> ModelCard:
    if name not in card.chat_templates:
        raise ConfigError(
            f"--hf-chat-template-name: {card.name} has no chat template named {name!r}. Its "
            f"templates are: {', '.join(card.chat_templates) or 'none'}."
        )
    templates = {"default": card.chat_templates[name]}
    return replace(card, chat_templates=templates, has_custom_template=True)


def _chat_template(given: str) -> str:
    """`--chat-template` is a file's name or the template itself."""
    if "{{" in given or "{%" in given:
        return given
    try:
        return expand_user_path(given).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"--chat-template: cannot read {given}: {getattr(error, 'strerror', error)}. "
            "Pass a UTF-8 Jinja file, or the template itself."
        ) from error
