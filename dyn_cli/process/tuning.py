"""Tidies a serving process once it has started."""

import ctypes
import gc
import resource
from contextlib import suppress

_ALLOCATIONS_PER_COLLECTION = 20_000  # Python's 700 would collect within every step


def freeze_startup_memory() -> None:
    """What is loaded by now stays, so the collector need not walk it, as streams wait."""
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # Loading a tokenizer frees tens of MiB, which glibc would keep.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def raise_open_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**20), hard))
