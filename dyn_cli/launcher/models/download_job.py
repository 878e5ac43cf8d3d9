"""What the launcher asks of the process that downloads."""

from msgspec import Struct

NO_GGUF = "dyn does not load GGUF files yet, so name the model's safetensors repository."


class FetchJob(Struct, frozen=True, kw_only=True):
    repo: str
    revision: str | None
    cache_dir: str | None
    with_code: bool
    weights: tuple[str, ...] = ()
    """Patterns in order of preference. With none, only the small files are fetched."""
    token: str | None = None
    """`--hf-token`. Without it, the library looks in its usual places."""
