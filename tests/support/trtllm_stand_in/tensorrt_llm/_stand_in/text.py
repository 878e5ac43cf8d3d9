def split_at(text, marker):
    """What precedes the marker, whether it is there, and what follows or may yet become it."""
    before, found, after = text.partition(marker)
    if found:
        return before, True, after
    start = next(n for n in range(len(text) + 1) if marker.startswith(text[n:]))
    return text[:start], False, text[start:]
