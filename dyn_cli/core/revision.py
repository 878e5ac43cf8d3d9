"""The weights and LoRA adapters that a pool should serve, where they differ from its launch.

Each has a digest, which enters the cache identity of its requests. KV that other weights computed
then never matches, in any tier, and no cache has to be flushed.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ServiceUnavailable
from dyn_cli.core.request import Request

_NUM_SAMPLES = 64
_SAMPLE_BYTES = 4096


class WeightsRevision(Struct, frozen=True):
    """A checkpoint that replaces the weights of the launch."""

    path: str
    digest: str
    version: str
    """The label that responses carry."""


class AdapterRevision(Struct, frozen=True):
    """The files of one LoRA adapter."""

    path: str
    digest: str


class ModelRevision(Struct, frozen=True):
    """All changes to one pool's model since its launch."""

    weights: WeightsRevision | None = None
    adapters: dict[str, AdapterRevision | None] = {}
    """The adapters by name. None stands for one of the launch that was unloaded."""

    def add_adapters(self, adapters: dict[str, AdapterRevision | None]) -> Self:
        return replace(self, adapters=self.adapters | adapters)

    def remove_adapters(self, names: Iterable[str]) -> Self:
        return self.add_adapters(dict.fromkeys(names))

    def list_engine_adapters(self) -> dict[str, str]:
        """Return each loaded adapter's path, by the name under which the engine has it."""
        loaded = self.adapters.items()
        return {name_adapter(name, each.digest): each.path for name, each in loaded if each}

    def describe(self, at_launch: EngineInfo) -> EngineInfo:
        """Return the info of an engine that has this revision."""
        digests = {name: each.digest for name, each in self.adapters.items() if each}
        kept = (name for name in at_launch.adapters if name not in self.adapters)
        return replace(
            at_launch,
            adapters=(*kept, *digests),
            adapter_digests=digests,
            weights_digest=self.weights.digest if self.weights else "",
            weight_version=self.weights.version if self.weights else "",
        )


class RequestVersion(NamedTuple):
    """The digests of the weights and of the adapter that serve a request. The launch has none."""

    weights: str = ""
    adapter: str = ""

    @classmethod
    def of_engine(cls, engine: EngineInfo, adapter: str | None) -> Self:
        return cls(engine.weights_digest, engine.adapter_digests.get(adapter or "", ""))

    def apply(self, request: Request) -> Request:
        """Return the request with the cache salt and adapter name that the engine must get."""
        if self.weights:
            salt = hashlib.sha256(f"{self.weights} {request.cache_salt}".encode()).hexdigest()
            request = replace(request, cache_salt=salt)
        if self.adapter and request.adapter:
            request = replace(request, adapter=name_adapter(request.adapter, self.adapter))
        return request


def name_adapter(name: str, digest: str) -> str:
    return f"{name}@{digest}"


def list_weight_files(directory: str | Path) -> list[Path]:
    return sorted(Path(directory).glob("*.safetensors"))


def fingerprint_files(files: Iterable[Path]) -> str:
    """Return a digest of the files' paths, times and samples. Reading them whole is too slow.

    The samples tell apart checkpoints from images and archives, whose times are all the same.
    """
    digest = hashlib.sha256()
    for path in files:
        stat = path.stat()
        digest.update(repr((str(path), stat.st_size, stat.st_mtime_ns)).encode())
        with path.open("rb") as file:
            for n in range(_NUM_SAMPLES):
                file.seek(n * stat.st_size // _NUM_SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def build_unloaded_adapter_error() -> ServiceUnavailable:
    return ServiceUnavailable("The LoRA adapter has just been unloaded or replaced.")
