"""Rewrite every generated page in docs/ from the code."""

from scripts.docs.pages import ROOT, render_pages

for path, text in render_pages().items():
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
        print(f"Updated {path.relative_to(ROOT)}")
