"""Translates the engines' own ways to set what dyn has another option for."""

from collections.abc import Mapping

from dyn_cli.config.options import OPTIONS
from dyn_cli.config.sources import OptionValue, parse_value
from dyn_cli.core.errors import ConfigError

VLLM_API_KEY = "VLLM_API_KEY"


def with_implied_settings(given: Mapping[str, OptionValue]) -> dict[str, OptionValue]:
    """Return one source's settings, with the other options that they decide."""
    implied = {}
    if "port" in given:  # so that a port overrides a weaker source's socket
        implied["uds"] = OptionValue(None, given["port"].origin)
    if "api-server-count" in given:
        count = implied["dyn-frontends"] = given["api-server-count"]
        frontends = given.get("dyn-frontends", count)
        if count.value not in (1, frontends.value):
            raise ConfigError(
                f"{count.origin}: --api-server-count is {count.value} and --dyn-frontends is "
                f"{frontends.value}. They set the same thing, so keep one."
            )
    if "sampling-defaults" in given and given["sampling-defaults"].value == "openai":
        neutral = implied["generation-config"] = OptionValue(
            "vllm", given["sampling-defaults"].origin
        )
        if given.get("generation-config", neutral).value != neutral.value:
            raise ConfigError(
                f"{neutral.origin}: --sampling-defaults and --generation-config both choose the "
                "default sampling. Keep one."
            )
    return implied | dict(given)


def read_vllm_api_key(environ: Mapping[str, str]) -> dict[str, OptionValue]:
    """As in vLLM, the environment variable holds one key, and an empty one counts as unset."""
    if not environ.get(VLLM_API_KEY):
        return {}
    key = parse_value(OPTIONS["api-key"], environ[VLLM_API_KEY], VLLM_API_KEY)
    return {"api-key": OptionValue((key,), VLLM_API_KEY)}
