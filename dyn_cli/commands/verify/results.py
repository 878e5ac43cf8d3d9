"""The outcomes of a conformance check, and the assertions with which a check reaches them."""

from typing import Literal

from msgspec import Struct

CheckOutcome = Literal["pass", "FAIL", "refused", "inert", "skipped"]
"""How a check ended. Only `FAIL` fails the suite.

- `refused`: the backend rejects the request field with HTTP 400, which is a valid way to lack it.
- `inert`: the backend declares that it accepts the field and ignores it.
- `skipped`: the check cannot run with this model or these settings.
"""


class ConformanceResult(Struct, frozen=True):
    """One row of the report. The field names are the keys of `--json`."""

    check: str
    result: CheckOutcome
    detail: str = ""


class CheckNotPassed(Exception):
    """Ends a check early, with any outcome other than `pass`."""

    def __init__(self, outcome: CheckOutcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


def expect(condition: object, message: str) -> None:
    """Fail the check with `message` unless `condition` is true."""
    if not condition:
        raise CheckNotPassed("FAIL", message)


def expect_equal(actual: object, expected: object, subject: str) -> None:
    """Fail the check unless the values are equal. `subject` says what they are."""
    expect(actual == expected, f"{subject}: expected {expected!r}, got {actual!r}")


def skip_unless(condition: object, reason: str) -> None:
    """Skip the check for `reason` unless `condition` is true."""
    if not condition:
        raise CheckNotPassed("skipped", reason)
