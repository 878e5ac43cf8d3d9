"""Matches a format's markup against a model's output.

Markup is compared as a series of *atoms*: tags, words, placeholders and single punctuation marks.
Whitespace between two atoms is free, because models do not reproduce it reliably.
"""

import re
from collections.abc import Sequence
from functools import cache

from dyn_cli.processing.parsers.reader import Scan, TextReader

Atoms = tuple[str, ...]

FUNCTION_NAME = re.compile(r"[\w.:/-]*")
_PLACEHOLDERS = {
    "$name": FUNCTION_NAME,
    "$id": re.compile(r"[\w.:-]*"),
    "$index": re.compile(r"\d*"),
}
_ATOM = re.compile(
    r"""
    \$(?:name|key|id|index)
    # A tag that repeats its inner punctuation outside of its brackets, as in %<%call%>%
    | (?P<left>[^\w\s<>|])<(?P=left)[^<>\s$]+(?P<right>[^\w\s<>|])>(?P=right)
    | <[^<>\s$]+> | \[/?[A-Z][A-Z_ ]+\]     # a whole tag
    | </?[\w|\uff5c][^\s<>$="]*             # the beginning of a tag that has attributes
    | </ | \"{3} | '{3} | \w+ | \s+ | .
    """,
    re.VERBOSE | re.DOTALL,
)


def split_atoms(markup: str) -> Atoms:
    """Return the atoms of `markup`, with each run of whitespace as one more atom."""
    return tuple(atom[0] for atom in _ATOM.finditer(markup))


@cache
def compile_markup(markup: str) -> Atoms:
    """Return the atoms that the output must have in order to match `markup`."""
    return tuple(atom for atom in split_atoms(markup) if not atom.isspace())


def fill_name(atoms: Atoms, name: str) -> Atoms:
    """Return `atoms` with a function's name in place of `$name`."""
    return tuple(name if atom == "$name" else atom for atom in atoms)


def is_tag(atom: str) -> bool:
    return len(atom) > 1 and (atom[0] in "<[" or atom[1] == "<")


def has_tag(atoms: Sequence[str]) -> bool:
    return any(map(is_tag, atoms))


def get_leading_space(markup: str) -> str:
    return markup[: len(markup) - len(markup.lstrip())]


def get_trailing_space(markup: str) -> str:
    return markup[len(markup.rstrip()) :]


def find_marker(markup: str) -> str:
    """Return the literal text to search for in the output, in order to find `markup` there.

    That is the markup up to its first tag, or else its first atom. Markup that begins with a
    placeholder is looked for at the start of each line.
    """
    atoms = split_atoms(markup.lstrip())
    if not atoms or atoms[0].startswith("$"):
        return "\n"
    for end, atom in enumerate(atoms, 1):
        if atom.isspace() or atom.startswith("$"):
            break
        if is_tag(atom):
            return "".join(atoms[:end])
    return atoms[0]


def match_markup(reader: TextReader, atoms: Atoms) -> Scan[str | None]:
    """Consume `atoms`, and return the text of their `$name`, or "" if they have none.

    If the output differs, consume nothing and return None.
    """
    start, name = reader.mark(), ""
    for position, atom in enumerate(atoms):
        text = yield from _read_atom(reader, atoms, position)
        if not _is_whole(text, atom) or (atom == "$name" and name and text != name):
            reader.rewind(start)
            return None
        if atom == "$name":
            name = text
    return name


def accept_markup(reader: TextReader, atoms: Atoms) -> Scan[bool]:
    """Consume `atoms` if all of them come next, and return whether they did."""
    return (yield from match_markup(reader, atoms)) is not None


def skip_markup(reader: TextReader, atoms: Atoms) -> Scan[Atoms]:
    """Consume as much of `atoms` as the model wrote, and return those atoms.

    After an atom that is missing, only a tag resumes the match, since anything else may be prose.
    """
    found: list[str] = []
    is_in_step = True
    for position, atom in enumerate(atoms):
        if is_in_step or is_tag(atom):
            start = reader.mark()
            text = yield from _read_atom(reader, atoms, position)
            is_in_step = _is_whole(text, atom)
            if is_in_step:
                found.append(atom)
            elif not text:  # An atom that the token limit cuts is consumed, but does not count.
                reader.rewind(start)
    return tuple(found)


def _is_whole(text: str, atom: str) -> bool:
    return text == atom or bool(text and atom in _PLACEHOLDERS)


def _read_atom(reader: TextReader, atoms: Atoms, position: int) -> Scan[str]:
    """Consume whitespace and one atom. Return the atom's text, or "" if it does not come next."""
    yield from reader.read_whitespace()
    atom = atoms[position]
    if atom not in _PLACEHOLDERS:
        start = reader.mark()
        yield from reader.accept_exact(atom)
        return atom[: reader.mark() - start]
    text = yield from reader.read_run(_PLACEHOLDERS[atom])
    if text.startswith("/"):  # Where tags are named after functions, this is a closing tag.
        return ""
    following = atoms[position + 1] if position + 1 < len(atoms) else " "
    if following in text:  # In `$name:$index`, the name has swallowed the colon and the index.
        text, _, rest = text.rpartition(following)
        reader.rewind(reader.mark() - len(following + rest))
    return text
