"""The sandbox's shortcuts must allow and deny exactly what Jinja's own sandbox does."""

import pytest
from jinja2.runtime import LoopContext, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.processing.chat.sandbox import ChatTemplateSandbox
from dyn_cli.processing.chat.template import compile_template

KEYS = {"role": "user", "items": 1, "pop": 2, "_private": 3, "method": "{}".format}


def start_loop():
    loop = LoopContext(["a", "b"], Undefined)
    next(loop)
    return loop


def describe(value):
    if isinstance(value, Undefined):
        return value._undefined_exception, value._undefined_message
    return type(value), value.__name__ if callable(value) else repr(value).partition(" at 0x")[0]


@pytest.mark.parametrize("obj", [KEYS, "{0.__class__}", [1], Namespace(KEYS), start_loop()])
def test_every_attribute_gets_jinjas_own_verdict(obj):
    ours, jinjas = ChatTemplateSandbox(), ImmutableSandboxedEnvironment()
    for name in {*dir(type(obj)), *KEYS, "missing", "_Namespace__attrs"}:
        assert describe(ours.getattr(obj, name)) == describe(jinjas.getattr(obj, name)), name


@pytest.mark.parametrize(
    "expression",
    ["'{0.__class__.__name__}'.format(m)", "m.update({})", "m.get.__self__.clear()", "m.__len__()"],
)
def test_unsafe_calls_are_rejected(expression):
    with pytest.raises(InvalidRequest, match="unsafe"):
        compile_template(f"{{{{ {expression} }}}}")({"m": {"role": "user"}})
