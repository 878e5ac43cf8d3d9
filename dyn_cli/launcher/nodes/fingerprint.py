"""A quick test of whether two hosts have the same model, for checkpoints too large to hash."""

import hashlib
from pathlib import Path

from dyn_cli.launcher.planning.pools import PreparedPool

_NUM_SAMPLES = 16
_SAMPLE_BYTES = 2**16


def fingerprint_model(pool: PreparedPool) -> dict[str, str]:
    """Return a digest of the config and of each weight file, by name. This reads from disk."""
    directory = Path(pool.card.model_dir)
    patterns = ("config.json", *pool.probe.weights)
    paths = {path for pattern in patterns for path in directory.glob(pattern) if path.is_file()}
    return {path.name: _digest_samples(path) for path in paths}


def find_different_file(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    """Return a file that differs. One that a host lacks may be a shard of another host's."""
    return next((name for name in sorted(ours) if theirs.get(name, ours[name]) != ours[name]), None)


def _digest_samples(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
