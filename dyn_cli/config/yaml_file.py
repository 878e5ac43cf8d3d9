"""Reads a YAML config file, whose keys are long flag names.

Values are taken from the syntax tree, as the user typed them. Loading them as Python objects would
turn the revision `0123456` into an octal number, and the model name `1.10` into `1.1`.
"""

import json
import re
from typing import Any, NamedTuple

import yaml

from dyn_cli.config import values
from dyn_cli.config.options import Option, find_option
from dyn_cli.config.sources import (
    EngineFlag,
    SettingsSource,
    normalize_flag_name,
    parse_value,
    read_text_file,
)
from dyn_cli.core.errors import ConfigError

_TAG_PREFIX = "tag:yaml.org,2002:"
_NULL_TAG = f"{_TAG_PREFIX}null"
_BOOL_TAG = f"{_TAG_PREFIX}bool"
_MERGE_TAG = f"{_TAG_PREFIX}merge"
# These take an address, but a file may also write `false` for "not in use".
_OPTIONS_UNSET_BY_FALSE = ("dyn-discovery", "dyn-ray")
_POOL_NAME = Option(
    "name", "NAME", values.parse_name, scope="pool", commands=frozenset(), help="The pool's name."
)
_KEY = re.compile(r"[A-Za-z][\w.+-]*")
# Text copied from a web page can have no-break spaces in its indentation and after its colons,
# where YAML would take them as part of a key or a value.
_LINE_PREFIX = re.compile(r"^[ \xa0]*([\w.-]+:[ \xa0]*|-[ \xa0]+)?", re.MULTILINE)


class _YamlEntry(NamedTuple):
    """One `key: value` of the file, with the key normalized as a flag name."""

    key: str
    node: yaml.Node
    origin: str


class _JsonLoader(yaml.SafeLoader):
    """A loader for nested values, which are passed on as JSON."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping whose keys are all strings, so that the key `on` does not become True."""
        self.flatten_mapping(node)
        for key, _ in node.value:
            key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, in which 1e-5 is a string.
_JsonLoader.add_implicit_resolver(
    f"{_TAG_PREFIX}float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml_file(path: str) -> SettingsSource:
    """Return the options, engine flags and pools in a YAML file. Errors name the line."""
    text = read_text_file(path, "--config")
    if not text.strip():
        raise ConfigError(
            f"--config: {path} is empty. Check the step that writes it, or leave --config out."
        )
    text = _LINE_PREFIX.sub(lambda match: match[0].replace("\xa0", " "), text)
    source = SettingsSource()
    try:
        for entry in _list_entries(path, _compose_document(path, text)):
            if entry.key == "pools":
                source.pools = _read_pools(path, entry.node)
            else:
                _read_entry(source, entry)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_describe_syntax_error(path, text, error)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(
            f"{path}:{line}: this line has a control character. Delete it."
        ) from error
    except RecursionError:
        raise ConfigError(f"{path}: a value contains itself or is nested too deeply.") from None
    return source


def read_scalar(source: SettingsSource, key: str, text: str, origin: str) -> None:
    """Add a setting to `source` as if a YAML file had the line `key: "text"`."""
    node = yaml.ScalarNode(_JsonLoader.DEFAULT_SCALAR_TAG, text)
    _read_entry(source, _YamlEntry(key, node, origin))


def _format_origin(path: str, node: yaml.Node) -> str:
    return f"{path}:{node.start_mark.line + 1}"


def _compose_document(path: str, text: str) -> yaml.Node | None:
    """Return the syntax tree of the file's only document, or None if the file is empty."""
    documents: list[yaml.Node] = [
        node for node in yaml.compose_all(text, _JsonLoader) if node.tag != _NULL_TAG
    ]
    if len(documents) > 1:
        origin = _format_origin(path, documents[1])
        raise ConfigError(f"{origin}: a second document starts here. Remove the `---`.")
    return documents[0] if documents else None


def _list_entries(path: str, mapping: yaml.Node | None) -> list[_YamlEntry]:
    """Return the entries of a mapping, with `<<` merged in. Reject invalid and repeated keys."""
    if mapping is None:
        return []
    if not isinstance(mapping, yaml.MappingNode):
        raise ConfigError(f"{_format_origin(path, mapping)}: expected lines of `flag-name: value`.")

    own_keys = {key for key, _ in mapping.value if key.tag != _MERGE_TAG}
    _JsonLoader("").flatten_mapping(mapping)  # puts merged keys first, so own keys override them
    entries: dict[str, _YamlEntry] = {}
    own_origins: dict[str, str] = {}
    for key, value in mapping.value:
        origin = _format_origin(path, key)
        flag = normalize_flag_name(key.value.strip()) if isinstance(key, yaml.ScalarNode) else ""
        if not _KEY.fullmatch(flag) or "=" in key.value:
            raise ConfigError(f"{origin}: a key must be a flag's name, such as max-model-len.")
        if flag in _OPTIONS_UNSET_BY_FALSE and (not value.value or _parse_bool(value) is False):
            continue
        option = find_option(flag, origin)
        if key in own_keys:
            name = option.name if option else flag  # so that an alias counts as a repeat too
            if name in own_origins:
                raise ConfigError(
                    f"{origin}: {flag} is already set at {own_origins[name]}. Keep one."
                )
            own_origins[name] = origin
        entries[flag] = _YamlEntry(flag, value, origin)
    return list(entries.values())


def _read_pools(path: str, node: yaml.Node) -> dict[str, SettingsSource]:
    """Return the settings of each pool in the list under `pools:`, by name."""
    if node.tag == _NULL_TAG:
        return {}
    if not isinstance(node, yaml.SequenceNode):
        origin = _format_origin(path, node)
        raise ConfigError(f"{origin}: pools must be a list. Begin each pool with `- `.")
    pools: dict[str, SettingsSource] = {}
    for index, item in enumerate(node.value):
        name, source = f"pool-{index}", SettingsSource()
        for entry in _list_entries(path, item):
            if entry.key == "name":
                name = parse_value(_POOL_NAME, _get_text(entry.node, entry.origin), entry.origin)
            else:
                _read_pool_entry(source, entry)
        if name in pools:
            origin = _format_origin(path, item)
            raise ConfigError(f"{origin}: two pools are named {name}. Rename one.")
        pools[name] = source
    return pools


def _read_pool_entry(source: SettingsSource, entry: _YamlEntry) -> None:
    key, _, origin = entry
    option = find_option(key, origin)
    if option and option.default_allowed_anywhere and _sets_default(entry, option):
        return
    if key == "pools" or (option and option.scope == "server"):
        raise ConfigError(
            f"{origin}: {key} applies to the whole server, not to one pool. Move it to the top "
            "level of the file."
        )
    if key in ("workers", "python", "gpus"):
        raise ConfigError(f"{origin}: {key} is not a key of a pool. Did you mean dyn-{key}?")
    _read_entry(source, entry)


def _sets_default(entry: _YamlEntry, option: Option) -> bool:
    """Return whether the entry leaves its option at the default value."""
    scratch = SettingsSource()
    _read_entry(scratch, entry)
    return all(setting.value == option.default for setting in scratch.options.values())


def _read_entry(source: SettingsSource, entry: _YamlEntry) -> None:
    """Add an entry to `source`, as one of dyn's options or as a flag of the engine."""
    option = find_option(entry.key, entry.origin)
    items = entry.node.value if isinstance(entry.node, yaml.SequenceNode) else [entry.node]
    texts = [_get_text(item, entry.origin) for item in items if item.tag != _NULL_TAG]
    # An empty value counts as unset, except for a secret, where `parse_value` rejects it.
    if not texts or (texts == [""] and not (option and option.secret)):
        return
    if option:
        _read_option(source, option, entry, texts)
    else:
        source.engine_flags.append(EngineFlag(_build_engine_args(entry, texts), entry.origin))


def _read_option(
    source: SettingsSource, option: Option, entry: _YamlEntry, texts: list[str]
) -> None:
    key, node, origin = entry
    boolean = _parse_bool(node)
    if option.command_line_only or option.name == "config":
        raise ConfigError(f"{origin}: --{key} works only on the command line. Remove it here.")
    if key.startswith("no-"):
        if boolean is None:
            raise ConfigError(f"{origin}: {key} must be true or false.")
        texts = [str(not boolean)]
    elif option.arity != "switch" and boolean is not None:
        raise ConfigError(
            f"{origin}: {key} takes {option.metavar}, not true or false. To unset it, leave the "
            "value empty."
        )
    source.set(option, texts, origin)


def _build_engine_args(entry: _YamlEntry, texts: list[str]) -> tuple[str, ...]:
    """Return the arguments for an engine flag. A boolean becomes `--flag` or `--no-flag`."""
    key, boolean = entry.key, _parse_bool(entry.node)
    if boolean is not None:
        if "." in key:  # a dotted flag sets one key of a JSON value
            return f"--{key}", json.dumps(boolean)
        is_on = not boolean if key.startswith("no-") else boolean
        name = key.removeprefix("no-")
        return (f"--{name}" if is_on else f"--no-{name}",)
    if len(texts) == 1 and re.match(r"-\D", texts[0]):  # on its own, it would look like a flag
        return (f"--{key}={texts[0]}",)
    return f"--{key}", *texts


def _parse_bool(node: yaml.Node) -> bool | None:
    """Return the boolean that a node holds, even in quotes, or None for any other value."""
    if isinstance(node, yaml.ScalarNode):
        word = node.value.lower()
        if node.tag == _BOOL_TAG or word in ("true", "false"):
            return word in ("true", "yes", "on")
    return None


def _get_text(node: yaml.Node, origin: str) -> str:
    """Return a scalar as it was typed, and a mapping or a list as JSON."""
    if isinstance(node, yaml.ScalarNode):
        if not node.tag.startswith(_TAG_PREFIX) or "python/" in node.tag:
            raise ConfigError(f"{origin}: the tag {node.tag} is not supported. Quote the value.")
        return str(node.value)
    try:
        return json.dumps(_JsonLoader("").construct_document(node), default=str, ensure_ascii=False)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        # PyYAML raises all of these for values that do not match their tag, such as `!!int a`.
        raise ConfigError(f"{origin}: this value cannot be passed as JSON: {error}.") from error


def _describe_syntax_error(path: str, text: str, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    message = f"{path}:{line}: invalid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line + 1 != line:
        message += f", {error.context} that starts on line {error.context_mark.line + 1}"
    if mark and text[mark.index : mark.index + 1] == "\t":
        return f"{message}. Use spaces instead of tabs."
    return f"{message}. Check the indentation, quotes and brackets there."
