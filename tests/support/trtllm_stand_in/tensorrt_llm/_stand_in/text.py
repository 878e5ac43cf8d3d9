def split_at(text, marker):
    """Return the text before the marker, whether it occurs, and the rest or a partial marker."""
    before, found, after = text.partition(marker)
    if found:
        return before, True, after
    start = next(n for n in range(len(text) + 1) if marker.startswith(text[n:]))
    return text[:start], False, text[start:]
