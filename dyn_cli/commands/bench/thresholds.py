"""`--require`: conditions on the result, which set the exit status."""

import operator
import re
from dataclasses import dataclass
from typing import Self

from dyn_cli.commands.bench.results import Result
from dyn_cli.commands.percentiles import NO_TIMES, Spread
from dyn_cli.core.errors import ConfigError

_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONDITION = re.compile(r"\s*([\w.]+)\s*([<>]=?)\s*(\d+\.?\d*|\.\d+)\s*")
_TIMES = [name for name in Result.__struct_fields__ if name.endswith("_ms")]
_PLAIN = [name for name in Result.__struct_fields__ if name not in (*_TIMES, "errors")]
_FIGURES = {*_PLAIN, *(f"{name}.{part}" for name in _TIMES for part in Spread.__struct_fields__)}


@dataclass(frozen=True, slots=True)
class Threshold:
    figure: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _CONDITION.fullmatch(text)):
            raise ConfigError(
                f"--require: {text!r} must look like 'first_token_ms.p99<200', in quotes."
            )
        if found[1] not in _FIGURES:
            raise ConfigError(
                f"--require: there is no figure {found[1]}. Use {', '.join(_PLAIN)}; or "
                f"{', '.join(_TIMES)} with .{', .'.join(Spread.__struct_fields__)}."
            )
        return cls(found[1], found[2], float(found[3]))

    def breach(self, result: Result) -> str | None:
        value = operator.attrgetter(self.figure)(result)
        times, _, part = self.figure.partition(".")
        if part and getattr(result, times) is NO_TIMES:
            value = None
        if value is not None and _COMPARE[self.sign](value, self.bound):
            return None
        found = "unknown" if value is None else f"{value:g}"
        return f"{self.figure} is {found}, and must be {self.sign} {self.bound:g}"


NO_FAILURES = Threshold("failed", "<=", 0)
