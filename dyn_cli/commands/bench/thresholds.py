"""The conditions of `--require`, which decide the exit status of `dyn bench`."""

import operator
import re
from dataclasses import dataclass
from typing import Self

from dyn_cli.commands.bench.results import BenchResult
from dyn_cli.commands.reporting import NO_SAMPLES, LatencySummary
from dyn_cli.core.errors import ConfigError

_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONDITION = re.compile(r"\s*([\w.]+)\s*([<>]=?)\s*(\d+\.?\d*|\.\d+)\s*")
_STATISTICS = LatencySummary.__struct_fields__
_LATENCIES = [name for name in BenchResult.__struct_fields__ if name.endswith("_ms")]
_SCALARS = [name for name in BenchResult.__struct_fields__ if name not in (*_LATENCIES, "errors")]
_METRICS = {*_SCALARS, *(f"{name}.{stat}" for name in _LATENCIES for stat in _STATISTICS)}


@dataclass(frozen=True, slots=True)
class MetricThreshold:
    """A condition on one metric of a `BenchResult`, such as `first_token_ms.p99<200`."""

    metric: str
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _CONDITION.fullmatch(text)
        if not match:
            raise ConfigError(
                f"--require: {text!r} must look like 'first_token_ms.p99<200', in quotes."
            )
        metric, comparison, bound = match.groups()
        if metric not in _METRICS:
            raise ConfigError(
                f"--require: there is no metric named {metric}. Use one of {', '.join(_SCALARS)}; "
                f"or one of {', '.join(_LATENCIES)} followed by .{', .'.join(_STATISTICS)}."
            )
        return cls(metric, comparison, float(bound))

    def find_violation(self, result: BenchResult) -> str | None:
        """Return a message if the result violates the condition, as an unmeasured metric does."""
        value = operator.attrgetter(self.metric)(result)
        if getattr(result, self.metric.partition(".")[0]) is NO_SAMPLES:
            value = None
        if value is not None and _OPERATORS[self.comparison](value, self.bound):
            return None
        shown = "unknown" if value is None else f"{value:g}"
        return f"{self.metric} is {shown}, but must be {self.comparison} {self.bound:g}"


NO_FAILURES = MetricThreshold("failed", "<=", 0)
"""The condition that applies unless a `--require` names `failed`."""
