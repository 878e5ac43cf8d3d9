"""Tells TensorRT-LLM's stable release from the pre-releases that do everything dyn asks for.

Both accept the same sampling parameters, and the stable release silently ignores several. Only
the version number shows that difference, so dyn cannot probe for it.
"""

import math
import re

import tensorrt_llm

UPGRADE = "Install TensorRT-LLM 1.3.0rc29 or later"
_FULL_SUPPORT_FROM = (1, 3, 0, 29)
_VERSION = re.compile(r"(\d+)\.(\d+)\.(\d+)(?:rc(\d+))?")


def is_limited_release() -> bool:
    """Return whether the installed TensorRT-LLM is older than 1.3.0rc29.

    Earlier pre-releases of 1.3 count as limited too, because they gained the missing features
    one at a time. So does a version that cannot be parsed.
    """
    found = _VERSION.match(tensorrt_llm.__version__)
    if found is None:
        return True
    major, minor, patch, candidate = found.groups()
    # A final release comes after all of its release candidates.
    release = (int(major), int(minor), int(patch), int(candidate) if candidate else math.inf)
    return release < _FULL_SUPPORT_FROM
