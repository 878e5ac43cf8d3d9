"""Rejects the features of a request that the model's workers do not support."""

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.features import uses_feature
from dyn_cli.core.grammar import StructuredOutputs
from dyn_cli.core.request import Request
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.validation import FieldNames

_FIRST_RELEASE_MAX_LOGPROBS = 20


def check_engines_support(sequence: Request, model: ServedModel, names: FieldNames) -> None:
    """Reject a feature that any of the model's engines lacks, since a sequence may migrate."""
    has_budget_and_grammar = (
        sequence.thinking_token_budget is not None and sequence.structured_outputs
    )
    for engine in model.engines:
        if has_budget_and_grammar and engine.needs_handoff:
            raise InvalidRequest(
                f"With the prefill/decode split, the {engine.backend} backend cannot combine a "
                "thinking budget with structured output or strict tools. Remove one of them.",
                names["thinking_token_budget"],
            )
        for feature, note in engine.refusals.items():
            # The frontend's own queue honors a priority on every engine.
            if feature == "priority" or not uses_feature(sequence, feature):
                continue
            param = names[feature]
            if feature == "structured_outputs" and sequence.structured_outputs:
                param = sequence.structured_outputs.param
            what = feature if param == feature else f"{feature}, which {param} asks for"
            fix = note or "Remove it from the request."
            raise InvalidRequest(
                f"The {engine.backend} backend does not support {what}. {fix}", param
            )


def check_releases_support(sequence: Request, model: ServedModel, names: FieldNames) -> None:
    """Reject a field that a worker of the first release would ignore, or drop its link for."""
    old = model.roster.first_release_worker
    if old is None:
        return
    sampling = sequence.sampling
    is_used = {
        "allowed_token_ids": sampling.allowed_token_ids is not None,
        "bad_words": bool(sampling.bad_words),
        "thinking_token_budget": sequence.thinking_token_budget is not None,
        "logprobs": (sampling.logprobs or 0) > _FIRST_RELEASE_MAX_LOGPROBS,
        "prompt_logprobs": (sampling.prompt_logprobs or 0) > _FIRST_RELEASE_MAX_LOGPROBS,
    }
    param = next((names[field] for field in is_used if is_used[field]), None)
    if param:
        raise InvalidRequest(
            f"The worker {old.id} runs an older release of dyn, which cannot apply this {param}. "
            "Remove it from the request, or upgrade the worker.",
            param,
        )


def check_can_parse_calls(model: ServedModel, constraint: StructuredOutputs | None) -> None:
    """Reject tools if the model's calls cannot be parsed. A forced call needs no parser."""
    is_forced = constraint and constraint.calls and constraint.calls.required
    if not (is_forced or model.card.tool_parser or model.spec.postprocessor.code == "user"):
        raise InvalidRequest(
            f"{model.card.name} is served without a tool-call parser, so it cannot use tools. "
            "Start dyn with --tool-call-parser, or with a --chat-template that has tool calls.",
            "tools",
        )
