"""The file of replies that `--reply-script` names.

The prompt alone chooses the reply. A counter would go wrong as soon as an agent retried a request,
asked for a title on the side, or reached another worker.
"""

import tomllib
from collections.abc import Collection
from typing import Annotated

import msgspec

from dyn_cli.config.sources import read_text_file
from dyn_cli.core.errors import ConfigError

TokensPerStep = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
_SearchText = Annotated[str, msgspec.Meta(min_length=1)]


class ReplyRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One reply, and the conditions under which sim gives it."""

    reply: str
    after: _SearchText | None = None
    """The text in the prompt that this reply answers."""
    contains: tuple[_SearchText, ...] | _SearchText = ()
    """Further texts that must be somewhere in the prompt."""
    tool: str | None = None
    """The name of a tool that the request must offer."""
    tokens_per_step: TokensPerStep = 1

    def find_in(self, prompt: str, tool_names: Collection[str]) -> int | None:
        """Return where `after` last ends in the prompt, or None if the rule does not apply.

        A rule without `after` returns 0, so it ranks below every rule that has one.
        """
        texts = (self.contains,) if isinstance(self.contains, str) else self.contains
        if (self.tool and self.tool not in tool_names) or any(t not in prompt for t in texts):
            return None
        if self.after is None:
            return 0
        start = prompt.rfind(self.after)
        return None if start < 0 else start + len(self.after)


class ReplyScript(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The rules of a reply script, in the file's order."""

    rules: Annotated[tuple[ReplyRule, ...], msgspec.Meta(min_length=1)]

    def choose_rule(self, prompt: str, tool_names: Collection[str]) -> int | None:
        """Return the index of the rule that answers the latest text in the prompt, if any does.

        Of several rules that answer the same text, the first one wins.
        """
        found = ((n, rule.find_in(prompt, tool_names)) for n, rule in enumerate(self.rules))
        positions = {n: position for n, position in found if position is not None}
        return max(positions, key=positions.__getitem__, default=None)


def load_reply_script(path: str) -> ReplyScript:
    """Read a script, which is JSON if the file's name ends in `.json`, and otherwise TOML."""
    text = read_text_file(path, "--reply-script")
    is_json = path.lower().endswith(".json")
    try:
        document = msgspec.json.decode(text) if is_json else tomllib.loads(text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(
            f"--reply-script: {path} is not valid {'JSON' if is_json else 'TOML'}: {error}. A "
            "script is TOML, or JSON if its name ends in .json."
        ) from error
    try:
        return msgspec.convert(document, ReplyScript)
    except msgspec.ValidationError as error:
        reply, *optional = ReplyRule.__struct_fields__
        raise ConfigError(
            f"--reply-script: {path}: {error}. A script has a list named rules. Each rule has a "
            f"{reply}, and may have {', '.join(optional)}."
        ) from error
