"""Formatting of byte counts for messages."""

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def format_size(size: float) -> str:
    """Return a number of bytes in binary units, such as `1.5 GiB`."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{round(size / 1024**power, 1):g} {_UNITS[power]}"
