"""How a check can end."""

from typing import Literal

from msgspec import Struct

Result = Literal["pass", "FAIL", "refused", "inert", "skipped"]


class Verdict(Struct, frozen=True):
    check: str
    result: Result
    detail: str = ""


class Unmet(Exception):
    """Ends a check with any result but a pass."""

    def __init__(self, result: Result, detail: str) -> None:
        super().__init__(detail)
        self.result = result


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unmet("FAIL", otherwise)


def expect_equal(found: object, wanted: object, what: str) -> None:
    expect(found == wanted, f"{what}: expected {wanted!r}, got {found!r}")


def skip_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Unmet("skipped", reason)
