"""A run in figures, and the table of them."""

import time
from collections import Counter
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import astuple

from dyn_cli.commands.bench.answer import Answer
from dyn_cli.commands.percentiles import Spread, spread

_DIGITS = 5  # times are counted in steps of 10 microseconds, which bounds their memory
_SHOWN_ERRORS = 5
_BUSY_CLIENT = 0.8


class Result(Struct, frozen=True, kw_only=True):
    requests: int
    failed: int
    errors: dict[str, int]
    duration_s: float
    requests_per_s: float
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_s: float
    cache_hit_rate: float | None
    """None if the server does not say."""
    first_token_ms: Spread
    inter_token_ms: Spread
    total_ms: Spread
    client_cpu_share: float
    """Of one core, by this command."""


class Tally:
    """Tokens and times are those of the requests that succeeded."""

    def __init__(self) -> None:
        self.requests = 0
        self.errors: Counter[str] = Counter()
        self.first_token_s: Counter[float] = Counter()
        self.gaps_s: Counter[float] = Counter()
        self.total_s: Counter[float] = Counter()
        self.tokens_by_second: Counter[int] = Counter()
        self._prompt_tokens = self._output_tokens = 0
        self._cached_tokens: int | None = None
        self._began_at, self._cpu_s = time.perf_counter(), time.process_time()

    def record(self, answer: Answer) -> None:
        self.requests += 1
        if answer.error:
            self.errors[answer.error] += 1
            return
        times = answer.token_times
        self.first_token_s[round(times[0] - answer.sent_at, _DIGITS)] += 1
        self.gaps_s.update([round(b - a, _DIGITS) for a, b in pairwise(times)])
        self.total_s[round(answer.ended_at - answer.sent_at, _DIGITS)] += 1
        self.tokens_by_second.update([int(at - self._began_at) for at in times])
        self._output_tokens += answer.output_tokens
        if usage := answer.usage:
            self._prompt_tokens += usage.prompt_tokens
            if usage.cached_tokens is not None:
                self._cached_tokens = (self._cached_tokens or 0) + usage.cached_tokens

    def result(self) -> Result:
        duration_s, failed = time.perf_counter() - self._began_at, self.errors.total()
        cached = self._cached_tokens
        return Result(
            requests=self.requests,
            failed=failed,
            errors=dict(self.errors.most_common()),
            duration_s=round(duration_s, 3),
            requests_per_s=round((self.requests - failed) / duration_s, 2),
            prompt_tokens=self._prompt_tokens,
            output_tokens=self._output_tokens,
            output_tokens_per_s=round(self._output_tokens / duration_s, 2),
            cache_hit_rate=None
            if cached is None
            else round(cached / (self._prompt_tokens or 1), 4),
            first_token_ms=spread(self.first_token_s),
            inter_token_ms=spread(self.gaps_s),
            total_ms=spread(self.total_s),
            client_cpu_share=round((time.process_time() - self._cpu_s) / duration_s, 2),
        )


def as_table(result: Result) -> str:
    hits = "not reported" if result.cache_hit_rate is None else f"{result.cache_hit_rate:.1%}"
    lines = [
        f"Requests     {result.requests:,} in {result.duration_s:,.1f} s, {result.failed:,} failed",
        f"Throughput   {result.requests_per_s:,.1f} requests/s, "
        f"{result.output_tokens_per_s:,.1f} output tokens/s",
        f"Tokens       {result.prompt_tokens:,} in, {result.output_tokens:,} out",
        f"Cache hits   {hits}",
        "",
        "ms".ljust(12) + "".join(f"{name:>11}" for name in Spread.__struct_fields__),
    ]
    times = result.first_token_ms, result.inter_token_ms, result.total_ms
    for name, row in zip(("first token", "inter-token", "total"), times, strict=True):
        lines.append(name.ljust(12) + "".join(f"{ms:11,.1f}" for ms in astuple(row)))
    notes = [f"{count:,} x {error}" for error, count in result.errors.items()][:_SHOWN_ERRORS]
    if result.client_cpu_share > _BUSY_CLIENT:
        notes.append("This command kept a core busy, so the server may be faster than shown.")
    return "\n".join([*lines, "", *notes]).rstrip()
