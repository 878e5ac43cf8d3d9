"""The report of `dyn check`, as text and as JSON."""

import difflib
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from dyn_cli.core.backend import Backend
from dyn_cli.core.output_format import DERIVED_PARSER
from dyn_cli.launcher.planning.processors import ProcessorPlan
from dyn_cli.processing.parity import ModelOutput, ParityCase
from dyn_cli.processing.parsers.formats import write_example_call

_CONTEXT_IDS = 3


@dataclass(frozen=True, slots=True)
class CaseComparison:
    """The outcomes of one case in dyn's processor and in the engine's."""

    case: ParityCase
    dyn: dict[str, Any]
    engine: dict[str, Any]

    @property
    def processor_name(self) -> str:
        return "postprocessor" if isinstance(self.case.source, ModelOutput) else "preprocessor"

    @property
    def agrees(self) -> bool:
        """Whether the outcomes match. Two rejections match, whatever their messages."""
        if "token_ids" in self.dyn and "token_ids" in self.engine:
            return bool(self.dyn["token_ids"] == self.engine["token_ids"])
        return self.dyn == self.engine or ("refused" in self.dyn and "refused" in self.engine)

    def format_diff(self) -> Iterator[str]:
        """Yield the difference, with `-` for dyn's lines and `+` for the engine's."""
        if self.dyn.keys() != self.engine.keys():
            yield from (f"-{_describe_result(self.dyn)}", f"+{_describe_result(self.engine)}")
            return
        dyn_lines, engine_lines = _format_outcome(self.dyn), _format_outcome(self.engine)
        if dyn_lines != engine_lines:
            # The first three lines of a unified diff are its header.
            yield from list(difflib.unified_diff(dyn_lines, engine_lines, n=1, lineterm=""))[3:]
            return
        yield " The text is the same, but the token ids differ:"
        sides = self.dyn["token_ids"], self.engine["token_ids"]
        matcher = difflib.SequenceMatcher(None, *sides, autojunk=False)
        for group in matcher.get_grouped_opcodes(_CONTEXT_IDS):
            yield f"-from token {group[0][1]}: {sides[0][group[0][1] : group[-1][2]]}"
            yield f"+from token {group[0][3]}: {sides[1][group[0][3] : group[-1][4]]}"


@dataclass(frozen=True, slots=True)
class ParityReport:
    """All comparisons for one model and backend."""

    model: str
    backend: Backend
    processors: ProcessorPlan
    comparisons: Sequence[CaseComparison]

    @property
    def agrees(self) -> bool:
        return all(comparison.agrees for comparison in self.comparisons)

    def format_json(self) -> str:
        report = {
            "model": self.model,
            "backend": self.backend.name,
            "same": self.agrees,
            "preprocessor": self.processors.preprocessor,
            "postprocessor": self.processors.postprocessor,
            "tool_call_parser": self.processors.card.tool_parser,
            "reasoning_parser": self.processors.card.reasoning_parser,
            "tool_call_example": write_example_call(self.processors.card),
            "cases": [
                {
                    "name": c.case.name,
                    "stage": c.processor_name,
                    "same": c.agrees,
                    "dyn": c.dyn,
                    "engine": c.engine,
                }
                for c in self.comparisons
            ],
        }
        return msgspec.json.encode(report).decode()

    def format_text(self) -> str:
        lines = [
            f"Comparing dyn's processors (-) with the {self.backend.name} backend's (+) for "
            f"{self.model}.",
            *(message.format() for message in self.processors.messages),
        ]
        card = self.processors.card
        example = write_example_call(card)
        if example:
            lines += ["The model writes a tool call like this:", textwrap.indent(example, "    ")]
        if self.backend.postprocessor and DERIVED_PARSER in (
            card.tool_parser,
            card.reasoning_parser,
        ):
            lines.append("Both sides use dyn's derived parsers, which the engine does not have.")
        if not self.backend.postprocessor:
            lines.append(
                "This backend uses dyn's parsers, so only prompts and decoded text can differ."
            )
        lines.append("")
        for comparison in self.comparisons:
            verdict = "same" if comparison.agrees else "DIFFERS"
            lines.append(f"{verdict:8} {comparison.processor_name}: {comparison.case.name}")
            if comparison.agrees and "refused" in comparison.dyn:
                lines.append(f"    both {_describe_result(comparison.dyn)}")
            elif not comparison.agrees:
                lines += [f"    {line}" for line in comparison.format_diff()]
        return "\n".join([*lines, "", self._summarize()])

    def _summarize(self) -> str:
        if not self.comparisons:
            return "This model uses the engine's own processors, so there is nothing to compare."
        differing = [comparison for comparison in self.comparisons if not comparison.agrees]
        if not differing:
            return f"All {len(self.comparisons)} cases agree."
        flags = " ".join(dict.fromkeys(f"--dyn-backend-{c.processor_name}" for c in differing))
        return (
            f"{len(differing)} of {len(self.comparisons)} cases differ. "
            f"To get the engine's behaviour, serve with {flags}."
        )


def _describe_result(outcome: dict[str, Any]) -> str:
    if "refused" in outcome:
        return f"rejected: {outcome['refused']}"
    return f"crashed: {outcome['crashed']}" if "crashed" in outcome else "accepted"


def _format_outcome(outcome: dict[str, Any]) -> list[str]:
    """Return an outcome as lines, escaped so that differences in whitespace are visible."""
    if "text" in outcome:
        return [repr(line)[1:-1] for line in outcome["text"].splitlines(keepends=True)]
    return [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in outcome.items()]
