"""Public test data, which is kept outside the project. docs/contributing.md has its source."""

import os
from pathlib import Path

import pytest


def data_file(name):
    directory = os.environ.get("DYN_TEST_DATA")
    if not directory:
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report("set DYN_TEST_DATA to the directory of public test data")
    return Path(directory, name)


def template(name):
    return data_file(f"chat-templates/{name}.jinja").read_text("utf-8")
