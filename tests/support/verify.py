"""Runs `dyn verify`, and sorts its checks by outcome."""

import json

from tests.support.cli import invoke_dyn


def verify(model, backend, *flags, env=None):
    """Return the names of the checks for each outcome. The exit status must agree with them."""
    result = invoke_dyn("verify", model, "--backend", backend, "--json", *flags, env=env)
    report, by_outcome = json.loads(result.stdout), {}
    for check in report["checks"]:
        by_outcome.setdefault(check["result"], set()).add(check["check"])
    expected = (1, False) if "FAIL" in by_outcome else (0, True)
    assert (result.returncode, report["passed"]) == expected
    return by_outcome
