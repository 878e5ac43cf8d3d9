"""The markup that a grammar enforces for each tool-call format.

A parser in `parsers.formats` accepts the many variations that models write. A grammar needs one
canonical form, which is defined here.
"""

from dataclasses import dataclass, replace

from dyn_cli.processing.parsers import formats
from dyn_cli.processing.parsers.formats import get_tool_format


@dataclass(frozen=True, slots=True, kw_only=True)
class ArgumentTags:
    """The tags around each argument, in formats that write arguments one by one and unquoted."""

    before_key: str
    after_key: str
    after_value: str
    string_padding: str = ""
    """Text on each side of a string value that is not part of the value."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CallMarkup:
    """The text around tool calls, which has this structure:

        marker prefix (before_name NAME after_name ARGUMENTS after_arguments separator)+ suffix

    The model must write `marker` exactly. In the other parts, it may omit whitespace.
    """

    marker: str
    prefix: str = ""
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    after_arguments: str = "}"
    separator: str | None
    """The text between two calls, or None if the format allows only one call."""
    suffix: str = ""
    tags: ArgumentTags | None = None
    """The tags around each argument, or None if the arguments are one JSON object."""
    is_marker_optional: bool = False
    may_follow_text: bool = True
    """Whether free text may precede the calls."""
    template_cue: str = ""
    """Text that the chat template must contain for this variant of the format to apply."""


PLAIN_JSON_MARKUP = CallMarkup(marker="", separator=", ", may_follow_text=False)
"""The markup for a model with no known format. It has no marker, so it suits only forced calls."""
HERMES_MARKUP = CallMarkup(
    marker="<tool_call>",
    before_name='\n{"name": "',
    after_arguments="}\n</tool_call>",
    separator="\n<tool_call>",
)
_DEEPSEEK_MARKUP = CallMarkup(
    marker=formats.DEEPSEEK_CALLS,
    before_name=formats.DEEPSEEK_CALL,
    after_name=formats.DEEPSEEK_SEP,
    after_arguments=formats.DEEPSEEK_CALL_END,
    separator="\n",
    suffix=formats.DEEPSEEK_CALLS_END,
)
_MARKUP_BY_FORMAT: dict[str, tuple[CallMarkup, ...]] = {
    "hermes": (HERMES_MARKUP,),
    "qwen3_coder": (
        replace(
            HERMES_MARKUP,
            before_name="\n<function=",
            after_name=">",
            after_arguments="\n</function>\n</tool_call>",
            tags=ArgumentTags(
                before_key="\n<parameter=",
                after_key=">",
                after_value="</parameter>",
                string_padding="\n",
            ),
        ),
    ),
    "glm45": (
        replace(
            HERMES_MARKUP,
            before_name="",
            after_name="",
            after_arguments="\n</tool_call>",
            tags=ArgumentTags(
                before_key="\n<arg_key>",
                after_key="</arg_key>\n<arg_value>",
                after_value="</arg_value>",
            ),
        ),
    ),
    "mistral": (
        CallMarkup(
            marker="[TOOL_CALLS]",
            before_name="",
            after_name="[ARGS]",
            after_arguments="",
            separator="[TOOL_CALLS]",
            template_cue="[ARGS]",
        ),
        CallMarkup(marker="[TOOL_CALLS]", prefix="[", separator=", ", suffix="]"),
    ),
    "deepseek_v3": (
        replace(
            _DEEPSEEK_MARKUP,
            before_name=f"{formats.DEEPSEEK_CALL}function{formats.DEEPSEEK_SEP}",
            after_name="\n```json\n",
            after_arguments=f"\n```{formats.DEEPSEEK_CALL_END}",
        ),
    ),
    "deepseek_v31": (_DEEPSEEK_MARKUP,),
    "llama3_json": (
        CallMarkup(
            marker="<|python_tag|>",
            after_name='", "parameters": ',
            separator="; ",
            is_marker_optional=True,
            may_follow_text=False,
        ),
    ),
    # A schema cannot constrain Python literals, so this format's calls are written as JSON too.
    "pythonic": (
        CallMarkup(
            marker="<|python_start|>",
            prefix="[",
            separator=", ",
            suffix="]",
            is_marker_optional=True,
            may_follow_text=False,
        ),
    ),
    "openai": (
        CallMarkup(
            marker="<|channel|>commentary to=functions.",
            before_name="",
            after_name=" <|constrain|>json<|message|>",
            after_arguments="",
            separator=None,
            may_follow_text=False,
        ),
    ),
}


def get_call_markup(tool_parser: str | None, template: str) -> CallMarkup | None:
    """Return the markup for a tool-call format and chat template, or None for an unknown format."""
    tool_format = get_tool_format(tool_parser)
    if tool_format is None:
        return None
    variants = _MARKUP_BY_FORMAT[tool_format.names[0]]
    return next(markup for markup in variants if markup.template_cue in template)
