"""`dyn explain`: asks a server why one saved request misses the prefix cache of another."""

import json
from typing import Any

from dyn_cli.commands.manage.address import ServerAddress, sanitize_for_terminal
from dyn_cli.config.sources import read_text_file
from dyn_cli.core.errors import ConfigError


def run_explain(
    address: ServerAddress, earlier_path: str, later_path: str, api: str | None, *, as_json: bool
) -> None:
    """Print the server's comparison of the request bodies in two files."""
    earlier, later = _read_body(earlier_path, "EARLIER"), _read_body(later_path, "LATER")
    result = address.fetch_json("/dyn/explain", {"earlier": earlier, "later": later, "api": api})
    if as_json:
        print(json.dumps(result))
    else:
        print(sanitize_for_terminal("\n".join(_format_report(result))))


def _read_body(path: str, argument: str) -> dict[str, Any]:
    try:
        body = json.loads(read_text_file(path, argument))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{argument}: {path} is not valid JSON: {error}.") from error
    if not isinstance(body, dict):
        raise ConfigError(f"{argument}: {path} must hold one request body, as a JSON object.")
    return body


def _format_report(result: dict[str, Any]) -> list[str]:
    comparison = result["comparison"]
    lines = [comparison["summary"], ""]
    if comparison["excerpt"]:
        # `repr` makes spaces, newlines and invisible characters show.
        shared, earlier, later = (
            repr(comparison["excerpt"][part]) for part in ("shared", "earlier", "later")
        )
        lines += [f"  both     {shared}", f"  earlier  {earlier}", f"  later    {later}", ""]
    best = max(result["ranks"], key=lambda rank: rank["cached_tokens"])
    holder = f", on {best['worker']}" if best["cached_tokens"] else ""
    lost = comparison["lost_tokens"]
    rows = [
        ("Earlier prompt", comparison["earlier_tokens"], ""),
        ("Later prompt", comparison["later_tokens"], ""),
        ("Shared", comparison["shared_tokens"], ""),
        ("Lost", lost, ", which are prefilled again" if lost else ""),
        ("Cached now", best["cached_tokens"], f" of the later prompt{holder}"),
    ]
    width = max(len(f"{count:,}") for _, count, _ in rows)
    return lines + [f"{label:<16}{count:>{width},} tokens{note}" for label, count, note in rows]
