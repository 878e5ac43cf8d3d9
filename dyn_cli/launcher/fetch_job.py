"""What the launcher asks of the process that downloads."""

from msgspec import Struct


class FetchJob(Struct, frozen=True, kw_only=True):
    repo: str
    revision: str | None
    cache_dir: str | None
    with_code: bool
    weights: tuple[str, ...] = ()
    """Patterns in order of preference. With none, only the small files are fetched."""
