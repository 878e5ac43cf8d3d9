"""The process that downloads a model from the Hugging Face Hub, once for all workers.

A download has a process of its own so that Ctrl-C can end it at once, in the middle of a transfer.
"""

import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm import tqdm

from dyn_cli.core.errors import ConfigError, DynError, LaunchError
from dyn_cli.ipc.control import DownloadResult, StartupPhase
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.launcher.models.gguf_names import (
    choose_gguf_files,
    list_gguf_stems,
    suggest_gguf_names,
)
from dyn_cli.launcher.models.weight_files import (
    DownloadJob,
    choose_weight_files,
    is_cached,
    prefer_cached_format,
)

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer*")
_MODULE_DIRECTORY = "[0-9]_*"  # sentence-transformers has `1_Pooling`, `2_Dense` and so on
_TRAINING_FILES = ("*_results.json", "trainer_state.json", "training_args.bin", "optimizer*")
# Every model or tokenizer repository has one of these. Fetching it reveals the snapshot directory.
_MARKER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "params.json")
_LISTING_TIMEOUT_S = 30
_PARALLEL_FILES = 8
_REPORT_INTERVAL_S = 0.1
_MIN_PROGRESS_BYTES = 10**7

_FetchFile = Callable[[str], Path]


def main(job: DownloadJob, parent: ParentConnection) -> None:
    """Download the job's files, or fall back on the cache, and report their directory.

    For a GGUF model, the report has the path of the file instead.
    """
    try:
        try:
            info = hub.model_info(
                job.repo,
                revision=job.revision,
                files_metadata=True,
                timeout=_LISTING_TIMEOUT_S,
                token=job.token,
            )
        except Exception:
            path = _find_cached_gguf(job, job.gguf_tag) if job.gguf_tag else _find_cached(job)
            if path is None:
                raise
        else:
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
            if job.gguf_tag:
                path = _download_gguf(job, job.gguf_tag, sizes, parent)
            else:
                path = _download(job, sizes, parent)
    except DynError:
        raise
    except Exception as error:  # the library passes on its HTTP client's errors, unwrapped
        raise _convert_error(job, error) from error
    parent.report(DownloadResult(str(path)))


def _choose_files(
    job: DownloadJob, names: Iterable[str], directory: Path, fetch: _FetchFile
) -> list[str]:
    """Return the repository's config and tokenizer files, and one set of weights."""
    usable = [name for name in names if not any(fnmatch(name, p) for p in _TRAINING_FILES)]
    weights = choose_weight_files(usable, prefer_cached_format(directory, job.weights), fetch)
    if job.weights and not weights:
        fix = _describe_gguf_files(job.repo, usable) or "Pick a repository that has them."
        raise ConfigError(
            f"{job.repo} has no weights that this backend loads ({', '.join(job.weights)}). {fix}"
        )
    patterns = (*_SMALL_FILES, "*.py") if job.with_code else _SMALL_FILES
    small = [
        name
        for name in usable
        if ("/" not in name or name.startswith("additional_chat_templates/"))
        and any(fnmatch(name, pattern) for pattern in patterns)
    ]
    module_files = ("config.json", "*.safetensors") if weights else ("config.json",)
    in_modules = tuple(f"{_MODULE_DIRECTORY}/{name}" for name in module_files)
    modules = [name for name in usable if any(fnmatch(name, pattern) for pattern in in_modules)]
    return list(dict.fromkeys(small + modules + weights))


def _download(job: DownloadJob, sizes: Mapping[str, int], parent: ParentConnection) -> Path:
    """Download the missing files, and return the snapshot directory."""
    download = partial(hub.hf_hub_download, job.repo, cache_dir=job.cache_dir, token=job.token)
    marker = next((name for name in _MARKER_FILES if name in sizes), None)
    if marker is None:
        problem = f"{job.repo} has no config.json, so it is not in Hugging Face format."
        raise ConfigError(f"{problem} {_describe_gguf_files(job.repo, sizes)}".rstrip())
    directory = Path(download(marker, revision=job.revision)).parent
    # The directory is named after its commit. Pin that, since a branch may move between files.
    download = partial(download, revision=directory.name)
    wanted = _choose_files(job, sizes, directory, lambda name: Path(download(name)))
    missing = [name for name in wanted if not (directory / name).exists()]
    progress = _DownloadProgress({name: sizes[name] for name in missing}, parent)

    def fetch(name: str) -> None:
        download(name, tqdm_class=progress.create_bar_class(name))

    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        list(threads.map(fetch, missing))
    return directory


def _download_gguf(
    job: DownloadJob, tag: str, sizes: Mapping[str, int], parent: ParentConnection
) -> Path:
    """Download all parts of one GGUF model, and return the path of the first."""
    first, *others = choose_gguf_files(job.repo, tag, sizes)
    progress = _DownloadProgress({name: sizes.get(name, 0) for name in (first, *others)}, parent)

    def fetch(name: str, revision: str | None) -> Path:
        bar_class = progress.create_bar_class(name)
        download = partial(hub.hf_hub_download, cache_dir=job.cache_dir, token=job.token)
        return Path(download(job.repo, name, revision=revision, tqdm_class=bar_class))

    path = fetch(first, job.revision)
    commit = path.parents[first.count("/")].name  # a branch may move between parts
    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        list(threads.map(partial(fetch, revision=commit), others))
    return path


def _describe_gguf_files(repo: str, names: Iterable[str]) -> str:
    """Return sentences that tell how to serve a repository's GGUF files, if it has any."""
    stems = list_gguf_stems(names)
    return f"It has GGUF files. {suggest_gguf_names(repo, stems)}" if stems else ""


def _find_cached_gguf(job: DownloadJob, tag: str) -> Path | None:
    """Return a GGUF model whose parts were all downloaded earlier."""
    repo_dir = Path(job.cache_dir or hub.constants.HF_HUB_CACHE).expanduser()
    repo_dir /= f"models--{job.repo.replace('/', '--')}"
    names = {
        str(path.relative_to(snapshot))
        for snapshot in repo_dir.glob("snapshots/*")
        for path in snapshot.rglob("*")
    }
    try:
        parts = choose_gguf_files(job.repo, tag, names)
    except ConfigError:
        return None
    paths = [hub.try_to_load_from_cache(job.repo, n, job.cache_dir, job.revision) for n in parts]
    return Path(str(paths[0])) if all(isinstance(path, str) for path in paths) else None


def _find_cached(job: DownloadJob) -> Path | None:
    """Return a complete earlier download, for use while the Hub is unreachable."""
    for marker in _MARKER_FILES:
        path = hub.try_to_load_from_cache(job.repo, marker, job.cache_dir, job.revision)
        if isinstance(path, str):
            directory = Path(path).parent
            return directory if not job.weights or is_cached(directory, job.weights) else None
    return None


class _DownloadProgress:
    """The sum of huggingface_hub's per-file progress bars, which is reported to the launcher."""

    def __init__(self, sizes: dict[str, int], parent: ParentConnection) -> None:
        self._sizes = sizes
        self._done = dict.fromkeys(sizes, 0)
        self._parent = parent
        self._lock = threading.Lock()
        self._reported_at = 0.0

    def create_bar_class(self, name: str) -> Any:
        """Return the `tqdm_class` for the download of one file."""
        advance = partial(self._advance, name)

        class ReportingBar(tqdm):  # type: ignore[type-arg]
            """A progress bar that reports instead of drawing."""

            def __init__(self, **options: Any) -> None:
                options["disable"] = True
                super().__init__(**options)

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                advance(int(self.n), int(self.total or 0))

        return ReportingBar

    def _advance(self, name: str, done_bytes: int, total_bytes: int) -> None:
        with self._lock:
            self._sizes[name] = max(self._sizes[name], total_bytes, done_bytes)
            self._done[name] = max(self._done[name], done_bytes)
            done, total, now = sum(self._done.values()), sum(self._sizes.values()), time.monotonic()
            if total >= _MIN_PROGRESS_BYTES and now - self._reported_at >= _REPORT_INTERVAL_S:
                self._reported_at = now
                self._parent.report(StartupPhase("downloading", done, total))


def _convert_error(job: DownloadJob, error: Exception) -> DynError:
    """Turn one of huggingface_hub's errors into a message with a fix."""
    repo, log_in = job.repo, "set HF_TOKEN or run `hf auth login`"
    match error:
        case errors.GatedRepoError():
            return ConfigError(
                f"{repo} is gated. Accept its terms at {hub.constants.ENDPOINT}/{repo}, "
                f"then {log_in}."
            )
        case errors.RevisionNotFoundError():
            return ConfigError(f"{repo} has no revision {job.revision!r}. Check --revision.")
        case errors.HFValidationError() if re.fullmatch(r"[\w.-]+:[\w.-]+", repo):
            return ConfigError(
                f"{repo!r} looks like a model of Ollama's library, and dyn downloads only from the "
                "Hugging Face Hub. Name a GGUF repository there, as in org/model-GGUF:Q4_K_M."
            )
        case errors.HFValidationError():
            return ConfigError(
                f"{repo!r} is neither a directory nor a model name such as org/model."
            )
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return ConfigError(
                f"{repo} is neither a directory nor an accessible model on the Hugging Face Hub "
                f"(HTTP {error.response.status_code}). Check the name; if it is private, {log_in}."
            )
        case errors.OfflineModeIsEnabled():
            return ConfigError(
                f"{repo} is not fully in the local cache, and HF_HUB_OFFLINE is set. Unset it, or "
                "pass a directory that holds the model."
            )
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return LaunchError(
        f"Cannot download {repo}: {cause}. Check the network and the disk, or pass a directory "
        "that holds the model."
    )


if __name__ == "__main__":
    run_child(DownloadJob, main)
