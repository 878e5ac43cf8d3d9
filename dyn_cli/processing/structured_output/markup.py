"""How a grammar writes each format's calls. Parsers take many spellings, and this picks one."""

from dataclasses import dataclass, replace

from dyn_cli.processing.parsers import formats
from dyn_cli.processing.parsers.formats import get_tool_format


@dataclass(frozen=True, slots=True, kw_only=True)
class Tags:
    """Arguments that are written one by one, with strings unquoted."""

    before_key: str
    after_key: str
    after_value: str
    frame: str = ""
    """Around a string, and not part of it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CallMarkup:
    """`opening lead (head NAME neck ARGUMENTS tail separator)+ closing`

    `opening` is exact. In the other parts, white space may be left out.
    """

    opening: str
    lead: str = ""
    head: str = '{"name": "'
    neck: str = '", "arguments": '
    tail: str = "}"
    separator: str | None
    """None if an answer has just one call."""
    closing: str = ""
    tags: Tags | None = None
    bare: bool = False
    """The opening may be left out."""
    follows_prose: bool = True
    cue: str = ""
    """It applies if the chat template has this."""


PLAIN = CallMarkup(opening="", separator=", ", follows_prose=False)
"""For a model with no format of its own. Nothing tells it from prose, so it suits forced calls."""
HERMES = CallMarkup(
    opening="<tool_call>",
    head='\n{"name": "',
    tail="}\n</tool_call>",
    separator="\n<tool_call>",
)
_DEEPSEEK = CallMarkup(
    opening=formats.CALLS,
    head=formats.CALL,
    neck=formats.SEP,
    tail=formats.CALL_END,
    separator="\n",
    closing=formats.CALLS_END,
)
_BY_FORMAT: dict[str, tuple[CallMarkup, ...]] = {
    "hermes": (HERMES,),
    "qwen3_coder": (
        replace(
            HERMES,
            head="\n<function=",
            neck=">",
            tail="\n</function>\n</tool_call>",
            tags=Tags(
                before_key="\n<parameter=", after_key=">", after_value="</parameter>", frame="\n"
            ),
        ),
    ),
    "glm45": (
        replace(
            HERMES,
            head="",
            neck="",
            tail="\n</tool_call>",
            tags=Tags(
                before_key="\n<arg_key>",
                after_key="</arg_key>\n<arg_value>",
                after_value="</arg_value>",
            ),
        ),
    ),
    "mistral": (
        CallMarkup(
            opening="[TOOL_CALLS]",
            head="",
            neck="[ARGS]",
            tail="",
            separator="[TOOL_CALLS]",
            cue="[ARGS]",
        ),
        CallMarkup(opening="[TOOL_CALLS]", lead="[", separator=", ", closing="]"),
    ),
    "deepseek_v3": (
        replace(
            _DEEPSEEK,
            head=f"{formats.CALL}function{formats.SEP}",
            neck="\n```json\n",
            tail=f"\n```{formats.CALL_END}",
        ),
    ),
    "deepseek_v31": (_DEEPSEEK,),
    "llama3_json": (
        CallMarkup(
            opening="<|python_tag|>",
            neck='", "parameters": ',
            separator="; ",
            bare=True,
            follows_prose=False,
        ),
    ),
    # A schema describes JSON, and not Python's literals.
    "pythonic": (
        CallMarkup(
            opening="<|python_start|>",
            lead="[",
            separator=", ",
            closing="]",
            bare=True,
            follows_prose=False,
        ),
    ),
    "openai": (
        CallMarkup(
            opening="<|channel|>commentary to=functions.",
            head="",
            neck=" <|constrain|>json<|message|>",
            tail="",
            separator=None,
            follows_prose=False,
        ),
    ),
}


def get_call_markup(tool_parser: str | None, template: str) -> CallMarkup | None:
    if (fmt := get_tool_format(tool_parser)) is None:
        return None
    return next(markup for markup in _BY_FORMAT[fmt.names[0]] if markup.cue in template)
