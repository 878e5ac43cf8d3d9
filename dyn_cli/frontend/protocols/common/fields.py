"""Decides what happens to request fields that an API's body type does not have."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.common import other_servers
from dyn_cli.frontend.validation import drop_nulls

log = logging.getLogger(__name__)

UnsupportedFields = other_servers.UnsupportedFields

OPENAI_IGNORED_FIELDS = {
    *("user", "metadata", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
"""Labels and hints in OpenAI's APIs, which by definition do not change the output."""

_MAX_LOGGED_FIELDS = 256
_MAX_PATH_CHARS = 64
_EMPTY: Mapping[str, Any] = {}
_LIST_INDEX = re.compile(r"\[\d+\]")


class FieldValidator:
    """Rejects unsupported fields, and logs each unknown field once.

    Client frameworks add fields of their own, so unknown fields are rejected only if `strict`.
    """

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self._logged: set[str] = set()

    def check(
        self,
        fields: object,
        known: Collection[str],
        unsupported: UnsupportedFields = _EMPTY,
        *,
        within: str = "",
        replacements: Mapping[str, str] = _EMPTY,
    ) -> None:
        """Check the keys of the JSON object `fields`, whose path in the request is `within`.

        `replacements` maps fields of other or older APIs to their equivalent in this one. At the
        top level of a body, the tables of `other_servers` apply too.
        """
        if not isinstance(fields, dict):  # it is unset, or `convert_fields` will reject it
            return
        others = drop_nulls(fields).keys() - known
        if others and not within:
            others -= other_servers.IGNORED_FIELDS
            unsupported = {**other_servers.UNSUPPORTED_FIELDS, **unsupported}
            replacements = {**other_servers.REPLACEMENTS, **replacements}
        for name in others:
            path = f"{within}.{name}" if within else name
            if any(_is_same_json(fields[name], neutral) for neutral in unsupported.get(name, ())):
                continue
            if name in replacements:
                raise InvalidRequest(f"{path} is not a field here. Use {replacements[name]}.", path)
            if name in unsupported:
                raise InvalidRequest(f"{path} is not supported. Remove it from the request.", path)
            self._report_unknown(path[:_MAX_PATH_CHARS])

    def report_unhonored(self, problem: str, path: str) -> None:
        """Log once that the request is served without what `path` asks for, or reject if strict."""
        if self._strict:
            raise InvalidRequest(
                f"{problem}. Remove {path}, or start dyn without --dyn-strict-fields.", path
            )
        if problem not in self._logged:
            self._logged.add(problem)
            log.warning("%s.", problem)

    def _report_unknown(self, path: str) -> None:
        if self._strict:
            raise InvalidRequest(
                f"The field {path!r} is unknown, and dyn runs with --dyn-strict-fields.", path
            )
        path = _LIST_INDEX.sub("[]", path)  # log a field once, not once for each list item
        if path not in self._logged and len(self._logged) < _MAX_LOGGED_FIELDS:
            self._logged.add(path)
            log.warning("A request has the unknown field %r, which has no effect.", path)


def _is_same_json(value: object, other: object) -> bool:
    """Compare as JSON does, where `false` is not 0 and `true` is not 1."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)
