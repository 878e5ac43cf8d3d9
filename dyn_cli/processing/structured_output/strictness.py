"""Reports strict tools that are served without enforcement.

Agent libraries mark every tool as strict by default, so rejecting one would lock those clients out.
"""

import logging

log = logging.getLogger(__name__)

_MAX_REASONS = 16
_logged_reasons: set[str] = set()


def report_unenforced_tools(reason: object) -> None:
    """Log a reason the first time that it occurs in this process."""
    if str(reason) not in _logged_reasons and len(_logged_reasons) < _MAX_REASONS:
        _logged_reasons.add(str(reason))
        log.warning("Strict tools are served, but their schemas are not enforced. %s", reason)
