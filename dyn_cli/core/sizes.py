"""Numbers of bytes, for people."""

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{round(size / 1024**power, 1):g} {_UNITS[power]}"
