"""The conversions to and from SGLang's formats that the tests on a real engine do not reach."""

import pytest

from dyn_cli.backends.sglang.sampling import build_generate_kwargs, convert_output
from dyn_cli.core.errors import EngineError, InvalidRequest, ServiceUnavailable
from dyn_cli.core.request import Request, Sampling


@pytest.mark.parametrize(("sign", "expected"), [(1, 3), (-1, -3), (None, None)])
def test_the_priority_follows_the_direction_of_sglangs_scheduler(sign, expected):
    request = Request(id="r", token_ids=[5], sampling=Sampling(max_tokens=1, priority=3))
    assert build_generate_kwargs(request, sign)["priority"] == expected


@pytest.mark.parametrize(
    ("status_code", "error_type"),
    [
        (400, InvalidRequest),
        (429, ServiceUnavailable),
        (503, ServiceUnavailable),
        (500, EngineError),
        (None, EngineError),
    ],
)
def test_an_abort_becomes_the_error_for_its_status_code(status_code, error_type):
    finish_reason = {"type": "abort", "status_code": status_code, "message": "the reason"}
    with pytest.raises(error_type, match="the reason"):
        convert_output(Sampling(max_tokens=1), [], {"finish_reason": finish_reason})
