"""What `dyn check` prints."""

import difflib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from dyn_cli.core.backend import Backend
from dyn_cli.launcher.planning.processors import Stages
from dyn_cli.processing.parity import ModelOutput, ParityCase

_CONTEXT_IDS = 3


@dataclass(frozen=True, slots=True)
class Comparison:
    trial: ParityCase
    dyn: dict[str, Any]
    engine: dict[str, Any]

    @property
    def stage(self) -> str:
        return "postprocessor" if isinstance(self.trial.given, ModelOutput) else "preprocessor"

    @property
    def agrees(self) -> bool:
        if "token_ids" in self.dyn and "token_ids" in self.engine:
            return bool(self.dyn["token_ids"] == self.engine["token_ids"])
        return self.dyn == self.engine or ("refused" in self.dyn and "refused" in self.engine)

    def diff(self) -> Iterator[str]:
        if self.dyn.keys() != self.engine.keys():
            yield from (f"-{_fate(self.dyn)}", f"+{_fate(self.engine)}")
            return
        ours, theirs = _lines(self.dyn), _lines(self.engine)
        if ours != theirs:
            yield from list(difflib.unified_diff(ours, theirs, n=1, lineterm=""))[3:]
            return
        yield " The text is the same, and its token ids are not:"
        sides = self.dyn["token_ids"], self.engine["token_ids"]
        matcher = difflib.SequenceMatcher(None, *sides, autojunk=False)
        for group in matcher.get_grouped_opcodes(_CONTEXT_IDS):
            yield f"-from token {group[0][1]}: {sides[0][group[0][1] : group[-1][2]]}"
            yield f"+from token {group[0][3]}: {sides[1][group[0][3] : group[-1][4]]}"


@dataclass(frozen=True, slots=True)
class Report:
    model: str
    backend: Backend
    stages: Stages
    comparisons: Sequence[Comparison]

    @property
    def agrees(self) -> bool:
        return all(comparison.agrees for comparison in self.comparisons)

    def as_json(self) -> str:
        report = {
            "model": self.model,
            "backend": self.backend.name,
            "same": self.agrees,
            "preprocessor": self.stages.preprocessor,
            "postprocessor": self.stages.postprocessor,
            "tool_call_parser": self.stages.card.tool_parser,
            "reasoning_parser": self.stages.card.reasoning_parser,
            "cases": [
                {
                    "name": c.trial.name,
                    "stage": c.stage,
                    "same": c.agrees,
                    "dyn": c.dyn,
                    "engine": c.engine,
                }
                for c in self.comparisons
            ],
        }
        return msgspec.json.encode(report).decode()

    def as_text(self) -> str:
        lines = [f"{self.model}: dyn (-) against {self.backend.name} (+)", *self.stages.notices]
        if not self.backend.postprocessor:
            lines.append(
                "This backend uses dyn's parsers, so only rendering and decoding can differ."
            )
        lines.append("")
        for comparison in self.comparisons:
            verdict = "same" if comparison.agrees else "DIFFERS"
            lines.append(f"{verdict:8} {comparison.stage}: {comparison.trial.name}")
            if comparison.agrees and "refused" in comparison.dyn:
                lines.append(f"    both {_fate(comparison.dyn)}")
            elif not comparison.agrees:
                lines += [f"    {line}" for line in comparison.diff()]
        return "\n".join([*lines, "", self._advice()])

    def _advice(self) -> str:
        if not self.comparisons:
            return "dyn leaves both stages of this model to the engine, so nothing can differ."
        differing = [comparison for comparison in self.comparisons if not comparison.agrees]
        if not differing:
            return f"All {len(self.comparisons)} cases agree."
        flags = " ".join(dict.fromkeys(f"--dyn-backend-{c.stage}" for c in differing))
        return (
            f"{len(differing)} of {len(self.comparisons)} cases differ. "
            f"To get the engine's behaviour, serve with {flags}."
        )


def _fate(outcome: dict[str, Any]) -> str:
    return next((f"{k}: {outcome[k]}" for k in ("refused", "crashed") if k in outcome), "accepted")


def _lines(outcome: dict[str, Any]) -> list[str]:
    """Escaped, so that differences in white space show."""
    if "text" in outcome:
        return [repr(line)[1:-1] for line in outcome["text"].splitlines(keepends=True)]
    return [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in outcome.items()]
