"""Checks that the documentation agrees with the code."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

from dyn_cli.config.options import OPTIONS
from scripts.docs.pages import render_pages

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
TOP_DIRECTORIES = "benchmarks|configs|docs|dyn_cli|examples|scripts|tests"


@cache
def read_prose(page):
    """Return a page without its fenced code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    """Return the anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_links(page):
    """Return the text, the file and the anchor of each relative link on a page."""
    links = re.findall(r"\[([^\[\]]*)\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", read_prose(page))
    return [
        (text, (page.parent / path).resolve() if path else page, anchor)
        for text, path, anchor in links
    ]


def find_in_pages(pattern):
    return {(p.name, match) for p in PAGES for match in re.findall(pattern, p.read_text())}


@cache
def read_sources():
    return [path.read_text() for path in sorted(ROOT.glob("dyn_cli/**/*.py"))]


def test_the_generated_pages_are_up_to_date():
    stale = [path.name for path, text in render_pages().items() if path.read_text() != text]
    assert not stale, "Run `python -m scripts.docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_exists(page):
    broken = [
        text
        for text, target, anchor in list_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken == []


def test_the_index_links_to_every_page():
    index = ROOT / "docs/index.md"
    linked = {index, *(target for _, target, _ in list_links(index))}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_every_source_path_in_the_docs_exists():
    paths = find_in_pages(rf"(?<![\w/.-])(?:{TOP_DIRECTORIES})/[\w./*-]*[\w*]")
    assert {(page, path) for page, path in paths if not any(ROOT.glob(path))} == set()


def test_every_page_that_the_source_names_exists():
    examples = [path.read_text() for path in ROOT.glob("configs/*.yaml")]
    named = re.findall(r"\bdocs/[\w/-]+\.md", "\n".join([*read_sources(), *examples]))
    assert {path for path in named if not (ROOT / path).exists()} == set()


def test_every_dyn_flag_in_the_docs_exists():
    flags = find_in_pages(r"--(?:no-)?(dyn-[a-z-]*[a-z])(?![\w-])")
    assert {(page, flag) for page, flag in flags if flag not in OPTIONS} == set()


def test_the_architecture_page_names_only_code_that_exists():
    """Each step of a walk links to a file, and names classes and functions in that file."""
    page = ROOT / "docs/design/architecture.md"
    steps = re.findall(r"^\| \d+ \| .*?\]\((.*?)\) \| (.*?) \|", read_prose(page), re.MULTILINE)
    assert steps
    for path, names in steps:
        defined = re.findall(r"(?:class|def) (\w+)", (page.parent / path).read_text())
        assert set(re.findall(r"\w+", names)) <= set(defined), path


def test_a_class_links_to_the_file_that_defines_it():
    links = [link for page in PAGES for link in list_links(page) if link[1].suffix == ".py"]
    classes = [(text[1:-1], file) for text, file, _ in links if re.fullmatch(r"`[A-Z]\w+`", text)]
    assert classes
    assert [name for name, file in classes if f"class {name}" not in file.read_text()] == []


def test_every_message_in_the_troubleshooting_page_is_in_the_source():
    """The first column quotes a message, with an ellipsis for each part that varies."""
    strings = "\n".join(
        node.value
        for source in read_sources()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    page = read_prose(ROOT / "docs/troubleshooting.md")
    messages = re.findall(r"^\| `([^`]+)` \|", page, flags=re.MULTILINE)
    assert messages
    parts = [part.strip() for message in messages for part in message.split("…")]
    assert [part for part in parts if part not in strings] == []
