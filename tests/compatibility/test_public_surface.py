"""Programs that were written against a release keep working with every later one."""

import pytest

from dyn_cli.core import errors
from tests.compatibility.surface import list_surface, read_record


@pytest.fixture(scope="module")
def surface():
    return list_surface()


def test_nothing_public_was_removed_or_changed(surface):
    assert sorted(read_record() - surface) == []


def test_everything_public_is_recorded(surface):
    assert sorted(surface - read_record()) == [], "run python -m tests.compatibility.surface"


@pytest.mark.parametrize(
    ("kind", "error_type"),
    [
        ("ConfigError", errors.ConfigError),
        ("LaunchError", errors.LaunchError),
        ("InvalidRequest", errors.InvalidRequest),
        ("Unresumable", errors.MigrationFailed),
        ("Unavailable", errors.ServiceUnavailable),
        ("EngineError", errors.EngineError),
    ],
)
def test_errors_travel_between_processes_under_their_first_names(kind, error_type):
    assert errors.ErrorInfo.from_error(error_type("message")).kind == kind
    assert type(errors.ErrorInfo(kind, "message").to_error()) is error_type
