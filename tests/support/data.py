"""Public test data, which is kept outside the project. docs/contributing.md has its source."""

import os
from pathlib import Path

import pytest


def data_file(name):
    if not (folder := os.environ.get("DYN_TEST_DATA")):
        pytest.skip("set DYN_TEST_DATA to the folder of public test data")
    return Path(folder, name)


def template(name):
    return data_file(f"chat-templates/{name}.jinja").read_text("utf-8")
