"""Downloads a model from the Hugging Face Hub, once for all workers.

It is a process of its own so that Ctrl-C ends it at once, in the middle of any transfer.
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
from dyn_cli.launcher.models.download_job import NO_GGUF, FetchJob
from dyn_cli.launcher.models.weight_files import (
    choose_weight_files,
    is_cached,
    prefer_cached_format,
)

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer*")
_TRAINING_FILES = ("*_results.json", "trainer_state.json", "training_args.bin", "optimizer*")
_ANCHORS = ("config.json", "tokenizer.json", "tokenizer_config.json", "params.json")
_LISTING_TIMEOUT_S = 30
_PARALLEL_FILES = 8
_REPORT_INTERVAL_S = 0.1
_WORTH_A_BAR_BYTES = 10**7

_Fetch = Callable[[str], Path]


def main(job: FetchJob, parent: ParentConnection) -> None:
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
            if (folder := _cached(job)) is None:
                raise
        else:
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
            folder = _download(job, sizes, parent)
    except DynError:
        raise
    except Exception as error:  # the library passes on its HTTP client's errors, unwrapped
        raise _explain(job, error) from error
    parent.report(DownloadResult(str(folder)))


def _wanted(job: FetchJob, names: Iterable[str], folder: Path, fetch: _Fetch) -> list[str]:
    usable = [name for name in names if not any(fnmatch(name, p) for p in _TRAINING_FILES)]
    weights = choose_weight_files(usable, prefer_cached_format(folder, job.weights), fetch)
    if job.weights and not weights:
        gguf = f" {NO_GGUF}" if any(name.endswith(".gguf") for name in usable) else ""
        raise ConfigError(
            f"{job.repo} has no weights that this backend loads ({', '.join(job.weights)}).{gguf} "
            "Pick a repository that has them."
        )
    patterns = (*_SMALL_FILES, "*.py") if job.with_code else _SMALL_FILES
    small = [
        name
        for name in usable
        if ("/" not in name or name.startswith("additional_chat_templates/"))
        and any(fnmatch(name, pattern) for pattern in patterns)
    ]
    return list(dict.fromkeys(small + weights))


def _download(job: FetchJob, sizes: Mapping[str, int], parent: ParentConnection) -> Path:
    download = partial(hub.hf_hub_download, job.repo, cache_dir=job.cache_dir, token=job.token)
    anchor = next((name for name in _ANCHORS if name in sizes), None)
    if anchor is None:
        gguf = f" {NO_GGUF}" if any(name.endswith(".gguf") for name in sizes) else ""
        raise ConfigError(
            f"{job.repo} has no config.json, so it is not in Hugging Face format.{gguf}"
        )
    folder = Path(download(anchor, revision=job.revision)).parent
    # The folder is named for its commit, and a branch may move between two files.
    download = partial(download, revision=folder.name)
    wanted = _wanted(job, sizes, folder, lambda name: Path(download(name)))
    missing = [name for name in wanted if not (folder / name).exists()]
    progress = _Progress({name: sizes[name] for name in missing}, parent)

    def fetch(name: str) -> None:
        download(name, tqdm_class=progress.bar_for(name))

    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        list(threads.map(fetch, missing))
    return folder


def _cached(job: FetchJob) -> Path | None:
    """An earlier download, for when the hub is out of reach."""
    for anchor in _ANCHORS:
        path = hub.try_to_load_from_cache(job.repo, anchor, job.cache_dir, job.revision)
        if isinstance(path, str):
            folder = Path(path).parent
            return folder if not job.weights or is_cached(folder, job.weights) else None
    return None


class _Progress:
    """Sums the library's bars, one per file, into reports for the launcher."""

    def __init__(self, sizes: dict[str, int], parent: ParentConnection) -> None:
        self._sizes = sizes
        self._done = dict.fromkeys(sizes, 0)
        self._parent = parent
        self._lock = threading.Lock()
        self._reported_at = 0.0

    def bar_for(self, name: str) -> Any:
        advance = partial(self._advance, name)

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, **options: Any) -> None:
                options["disable"] = True
                super().__init__(**options)

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                advance(int(self.n), int(self.total or 0))

        return Bar

    def _advance(self, name: str, done_bytes: int, total_bytes: int) -> None:
        with self._lock:
            self._sizes[name] = max(self._sizes[name], total_bytes, done_bytes)
            self._done[name] = max(self._done[name], done_bytes)
            done, total, now = sum(self._done.values()), sum(self._sizes.values()), time.monotonic()
            if total >= _WORTH_A_BAR_BYTES and now - self._reported_at >= _REPORT_INTERVAL_S:
                self._reported_at = now
                self._parent.report(StartupPhase("downloading", done, total))


def _explain(job: FetchJob, error: Exception) -> DynError:
    repo, log_in = job.repo, "set HF_TOKEN or run `hf auth login`"
    match error:
        case errors.GatedRepoError():
            return ConfigError(
                f"{repo} is gated. Accept its terms at {hub.constants.ENDPOINT}/{repo}, "
                f"then {log_in}."
            )
        case errors.RevisionNotFoundError():
            return ConfigError(f"{repo} has no revision {job.revision!r}. Check --revision.")
        case errors.HFValidationError() if re.fullmatch(r"[\w.-]+/[\w.-]+:\w+", repo):
            return ConfigError(f"{repo} names a GGUF quantization. {NO_GGUF}")
        case errors.HFValidationError():
            return ConfigError(f"{repo!r} is neither a folder nor a model name such as org/model.")
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return ConfigError(
                f"{repo} is neither a folder nor a model that the Hugging Face Hub gives you "
                f"(HTTP {error.response.status_code}). Check the name; if it is private, {log_in}."
            )
        case errors.OfflineModeIsEnabled():
            return ConfigError(
                f"{repo} is not fully in the local cache, and HF_HUB_OFFLINE is set. Unset it, or "
                "pass a folder that holds the model."
            )
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return LaunchError(
        f"Cannot download {repo}: {cause}. Check the network and the disk, or pass a folder that "
        "holds the model."
    )


if __name__ == "__main__":
    run_child(FetchJob, main)
