"""Process-wide settings for the frontend and the workers."""

import ctypes
import gc
import resource
from contextlib import suppress

_ALLOCATIONS_PER_COLLECTION = 20_000  # Python's default of 700 would collect in every engine step


def collect_garbage_rarely() -> None:
    """Call this before a process imports much. Python's default also slows an engine's import."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)


def freeze_startup_memory() -> None:
    """Exempt everything loaded so far from garbage collection, whose pauses stall all streams."""
    gc.freeze()
    collect_garbage_rarely()
    # Loading a tokenizer frees tens of MiB, which glibc would not return to the system by itself.
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard limit, since each client needs one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**20), hard))
