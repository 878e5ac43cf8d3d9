"""Translates settings of vLLM's and SGLang's own servers into the options that dyn has for them."""

from collections.abc import Mapping

from dyn_cli.config.options import OPTIONS
from dyn_cli.config.sources import OptionValue, parse_value
from dyn_cli.core.errors import ConfigError

VLLM_API_KEY = "VLLM_API_KEY"
_KEEP_ALIVE_VARIABLES = ("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "SGLANG_TIMEOUT_KEEP_ALIVE")


def add_implied_options(given: Mapping[str, OptionValue]) -> dict[str, OptionValue]:
    """Return the options of one source, together with the other options that they imply."""
    implied = {}
    if "port" in given:
        # A port overrides a Unix socket that a source of lower precedence sets.
        implied["uds"] = OptionValue(None, given["port"].origin)
    if "api-server-count" in given:
        count = given["api-server-count"]
        frontends = given.get("dyn-frontends", count)
        if count.value not in (1, frontends.value):
            raise ConfigError(
                f"{count.origin}: --api-server-count is {count.value} and --dyn-frontends is "
                f"{frontends.value}. They set the same thing, so keep one."
            )
        implied["dyn-frontends"] = count
    if "sampling-defaults" in given and given["sampling-defaults"].value == "openai":
        neutral = OptionValue("vllm", given["sampling-defaults"].origin)
        if given.get("generation-config", neutral).value != neutral.value:
            raise ConfigError(
                f"{neutral.origin}: --sampling-defaults and --generation-config both choose the "
                "default sampling parameters. Keep one."
            )
        implied["generation-config"] = neutral
    return implied | dict(given)


def read_keep_alive_timeout(environ: Mapping[str, str]) -> dict[str, OptionValue]:
    """Return `--dyn-keep-alive-timeout` as vLLM's or SGLang's environment variable sets it."""
    option = OPTIONS["dyn-keep-alive-timeout"]
    for name in _KEEP_ALIVE_VARIABLES:
        if environ.get(name):
            return {option.name: OptionValue(parse_value(option, environ[name], name), name)}
    return {}


def read_vllm_api_key(environ: Mapping[str, str]) -> dict[str, OptionValue]:
    """Return `--api-key` as `VLLM_API_KEY` sets it.

    As in vLLM, that environment variable holds a single key, and an empty one counts as unset.
    """
    if not environ.get(VLLM_API_KEY):
        return {}
    key = parse_value(OPTIONS["api-key"], environ[VLLM_API_KEY], VLLM_API_KEY)
    return {"api-key": OptionValue((key,), VLLM_API_KEY)}
