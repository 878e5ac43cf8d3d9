"""The settings that one source gives: the command line, the environment or a config file."""

import codecs
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dyn_cli.config.options import OPTIONS, Option
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.paths import expand_user_path

COMMAND_LINE_ORIGIN = "command line"
DEFAULT_ORIGIN = "default"


@dataclass(frozen=True, slots=True)
class OptionValue:
    """The parsed value of one of dyn's options, and where it was set."""

    value: Any
    origin: str
    """`COMMAND_LINE_ORIGIN`, `DEFAULT_ORIGIN`, an environment variable's name, or `FILE:LINE`."""


@dataclass(frozen=True, slots=True)
class EngineFlag:
    """One of the engine's flags with its values, spelled as the engine will receive them."""

    args: tuple[str, ...]
    origin: str
    verbatim: bool = False
    """The flag came after `--`, so dyn passes it on even if it belongs to the engine's server."""
    counts_gpus: bool = False
    """The value is a placeholder for the number of GPUs per worker, as LMI's `max` is."""

    @property
    def name(self) -> str:
        return normalize_flag_name(self.args[0])

    @property
    def values(self) -> tuple[str, ...]:
        _, equals, attached = self.args[0].partition("=")
        return (attached, *self.args[1:]) if equals else self.args[1:]


@dataclass(slots=True)
class SettingsSource:
    """Everything that one source sets, before it is merged with the other sources."""

    options: dict[str, OptionValue] = field(default_factory=dict)
    """dyn's own options, by name."""
    engine_flags: list[EngineFlag] = field(default_factory=list)
    json_overrides: dict[str, dict[tuple[str, ...], Any]] = field(default_factory=dict)
    """The values of dotted flags such as `--option.a.b 1`, by option and key path. They replace
    single keys of a JSON option, whichever source supplies the rest of its value."""
    notices: list[str] = field(default_factory=list)
    """Messages for the user about settings that were accepted but have no effect."""
    pools: dict[str, "SettingsSource"] = field(default_factory=dict)
    """The settings of each pool, by name. Only a YAML file can define pools."""

    def set(self, option: Option, texts: Sequence[str], origin: str) -> None:
        """Parse and store an option's value. A list option adds to its earlier values."""
        if option.arity == "many":
            earlier = self.options[option.name].value if option.name in self.options else ()
            added = [parse_value(option, text, origin) for text in _expand_json_list(texts)]
            value = (*earlier, *added)
        elif len(texts) == 1:
            value = parse_value(option, texts[0], origin)
        else:
            raise ConfigError(f"{origin}: --{option.name} takes one value, not {len(texts)}.")
        self.options[option.name] = OptionValue(value, origin)


def normalize_flag_name(arg: str) -> str:
    """Return a flag's normalized name: `max-model-len` for `--max_model_len=8`.

    The keys of a dotted flag keep their spelling, because they are JSON keys.
    """
    name, dot, keys = arg.partition("=")[0].lstrip("-").partition(".")
    return name.replace("_", "-") + dot + keys


def read_environment(environ: Mapping[str, str]) -> SettingsSource:
    """Return the options that `DYN_*` environment variables set."""
    source = SettingsSource()
    for option in OPTIONS.values():
        text = environ.get(option.env_var)
        if text is None or option.command_line_only:
            continue
        # An empty value counts as unset, except for a secret, where `parse_value` rejects it: an
        # empty API key is more likely a deployment mistake than a wish for no authentication.
        if not text and not option.secret:
            continue
        is_comma_separated = option.arity == "many" and not text.startswith("[")
        source.set(option, text.split(",") if is_comma_separated else [text], option.env_var)
    return source


def parse_value(option: Option, text: str, origin: str) -> Any:
    """Convert `text` to the option's value, or raise an error that names the flag and `origin`."""
    if not text.strip():
        raise ConfigError(f"{origin}: --{option.name} is empty. Give it a value or leave it out.")
    if "\0" in text:
        raise ConfigError(f"{origin}: --{option.name} has a NUL character. Delete it.")
    try:
        text.encode()  # fails on the surrogates that stand for undecodable bytes in `sys.argv`
        return option.parse(text)
    except UnicodeError:
        raise ConfigError(f"{origin}: --{option.name} must be UTF-8 text.") from None
    except ValueError as error:
        raise ConfigError(f"{origin}: --{option.name} {error}, not {text!r}.") from None


def read_text_file(path: str, flag: str) -> str:
    """Return the text of the file that `flag` names. It may be UTF-8, or UTF-16 with a BOM."""
    try:
        data = expand_user_path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"{flag}: cannot read {path}: {error.strerror}.") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from error


def _expand_json_list(texts: Sequence[str]) -> Sequence[str]:
    """Return the items of a single JSON array, which is how vLLM takes some lists."""
    if len(texts) == 1 and texts[0].startswith("["):
        try:
            return [str(item) for item in json.loads(texts[0])]
        except (ValueError, RecursionError):
            pass
    return texts
