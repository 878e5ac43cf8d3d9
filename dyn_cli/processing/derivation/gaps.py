"""Compares pieces of markup atom by atom, so that no tag or word is ever cut in two."""

from collections.abc import Sequence

from dyn_cli.processing.parsers.markup import compile_markup, split_atoms


class UnknownLayout(Exception):
    """The template's rendering lacks a marker word, or has the words in an unexpected order."""


def split_at(text: str, *words: str) -> list[str]:
    """Return the gaps before, between and after the first occurrences of `words`, in order."""
    gaps = []
    for word in words:
        gap, found, text = text.partition(word)
        if not found:
            raise UnknownLayout
        gaps.append(gap)
    return [*gaps, text]


def find_common_prefix(*texts: str) -> str:
    return "".join(_take_common([split_atoms(text) for text in texts]))


def find_prefix_ignoring_space(first: str, *others: str) -> str:
    """Return the part of `first` with which all the texts begin, whitespace aside."""
    shared = _take_common([compile_markup(text) for text in (first, *others)])
    return first.removesuffix((remove_leading(first, " ".join(shared)) or "").lstrip())


def find_common_suffix(*texts: str) -> str:
    return "".join(reversed(_take_common([split_atoms(text)[::-1] for text in texts])))


def remove_leading(text: str, markup: str) -> str | None:
    """Return the rest of `text` if it begins with `markup`, whitespace aside, or else None."""
    for atom in compile_markup(markup):
        if not text.lstrip().startswith(atom):
            return None
        text = text.lstrip().removeprefix(atom)
    return text


def remove_trailing(text: str, markup: str) -> str | None:
    """Return the rest of `text` if it ends with `markup`, whitespace aside, or else None."""
    for atom in reversed(compile_markup(markup)):
        if not text.rstrip().endswith(atom):
            return None
        text = text.rstrip().removesuffix(atom)
    return text


def find_closer(*gaps: str) -> str:
    """Return the markup with which all `gaps` close what precedes them.

    That is their common prefix, less its end if that merely begins the next tag. Such an end shows
    where every tag has the same prefix, because the closer then begins with it too.
    """
    closer = find_common_prefix(*gaps).rstrip()
    atoms = split_atoms(closer.lstrip())
    for length in range(len(atoms) // 2, 0, -1):
        if atoms[:length] == atoms[-length:] and any(map(str.isalpha, "".join(atoms[:length]))):
            return closer.removesuffix("".join(atoms[:length])).rstrip()
    return closer


def _take_common(sequences: Sequence[Sequence[str]]) -> list[str]:
    common = []
    for atoms in zip(*sequences, strict=False):
        if len(set(atoms)) > 1:
            break
        common.append(atoms[0])
    return common
