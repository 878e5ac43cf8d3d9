"""Reads a YAML config file.

Values are taken from the syntax tree as the user typed them. Loading them as Python objects would
turn the revision `0123456` into an octal number and the name `1.10` into `1.1`.
"""

import codecs
import json
import re
from functools import partial
from typing import Any

import yaml

from dyn_cli.config import values
from dyn_cli.config.options import (
    COMMAND_LINE_ONLY,
    DEFAULT_ALLOWED_ANYWHERE,
    POOL_OPTIONS,
    Option,
    find_option,
)
from dyn_cli.config.sources import EngineFlag, SettingsSource, flag_name, parse_value
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.paths import expand_user_path

_NULL, _BOOL, _MERGE = (f"tag:yaml.org,2002:{kind}" for kind in ("null", "bool", "merge"))
_MAY_BE_FALSE = ("dyn-discovery", "dyn-ray")
_POOL_NAME = Option("name", "NAME", "", values.name)
_KEY = re.compile(r"[A-Za-z][\w.+-]*")
# Web pages put no-break spaces in indentation and after colons, where YAML takes them as text.
_PASTED_SPACES = re.compile(r"^[ \xa0]*([\w.-]+:[ \xa0]*|-[ \xa0]+)?", re.MULTILINE)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """JSON's keys are strings, so `on` must not become `true`."""
        self.flatten_mapping(node)
        for key, _ in node.value:
            key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, where 1e-5 is a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config_file(name: str) -> SettingsSource:
    text = _PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), read_text(name))
    layer = SettingsSource()
    try:
        for key, (origin, node) in _entries(name, _document(name, text)).items():
            if key == "pools":
                layer.pools = _read_pools(name, node)
            else:
                _read_entry(layer, key, node, origin)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(name, text, error)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{name}:{line}: a control character is here. Delete it.") from error
    except RecursionError:
        raise ConfigError(f"{name}: a value contains itself or is nested too deeply.") from None
    return layer


def read_text(name: str, flag: str = "--config") -> str:
    try:
        data = expand_user_path(name).read_bytes()
    except OSError as error:
        raise ConfigError(f"{flag}: cannot read {name}: {error.strerror}.") from error
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}:{line}: this is not UTF-8. Save the file as UTF-8.") from error


def _place(name: str, node: yaml.Node) -> str:
    return f"{name}:{node.start_mark.line + 1}"


def _document(name: str, text: str) -> yaml.Node | None:
    documents: list[yaml.Node] = [n for n in yaml.compose_all(text, _Loader) if n.tag != _NULL]
    for extra in documents[1:]:
        raise ConfigError(
            f"{_place(name, extra)}: a second document starts here. Remove the `---`."
        )
    return next(iter(documents), None)


def _read_pools(name: str, listed: yaml.Node) -> dict[str, SettingsSource]:
    if listed.tag == _NULL:
        return {}
    if not isinstance(listed, yaml.SequenceNode):
        raise ConfigError(f"{_place(name, listed)}: pools must be a list. Begin each with `- `.")
    pools: dict[str, SettingsSource] = {}
    for number, item in enumerate(listed.value):
        layer, label = SettingsSource(), f"pool-{number}"
        for key, (origin, node) in _entries(name, item).items():
            option = find_option(key, origin)
            if key == "name":
                label = parse_value(_POOL_NAME, _text(node, origin), origin)
            elif option and _restates_default(option, key, node, origin):
                continue
            elif key == "pools" or (option and option.name not in POOL_OPTIONS):
                raise ConfigError(f"{origin}: {key} is for the whole tree. Move it to the top.")
            elif key in ("workers", "python", "gpus"):
                raise ConfigError(f"{origin}: {key} is not a key. Did you mean dyn-{key}?")
            else:
                _read_entry(layer, key, node, origin)
        if pools.setdefault(label, layer) is not layer:
            raise ConfigError(f"{_place(name, item)}: two pools are named {label}. Rename one.")
    return pools


def _restates_default(option: Option, key: str, node: yaml.Node, origin: str) -> bool:
    if option.name not in DEFAULT_ALLOWED_ANYWHERE:
        return False
    _read_entry(alone := SettingsSource(), key, node, origin)
    return all(setting.value == option.default for setting in alone.settings.values())


def _entries(name: str, root: yaml.Node | None) -> dict[str, tuple[str, yaml.Node]]:
    """Each key, as a flag name, with its place in the file and its value."""
    place = partial(_place, name)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{place(root)}: expected lines of `flag-name: value`.")

    written = {key for key, _ in root.value if key.tag != _MERGE}
    _Loader("").flatten_mapping(root)  # merged keys come first, so written ones replace them
    entries: dict[str, tuple[str, yaml.Node]] = {}
    first_written: dict[str, str] = {}
    for key, value in root.value:
        flag = flag_name(key.value.strip()) if isinstance(key, yaml.ScalarNode) else ""
        if not _KEY.fullmatch(flag) or "=" in key.value:
            raise ConfigError(f"{place(key)}: a key must be a flag's name, such as max-model-len.")
        if flag in _MAY_BE_FALSE and (not value.value or _truth(value) is False):
            continue
        option = find_option(flag, place(key))
        if key in written:
            same = option.name if option else flag
            if same in first_written:
                raise ConfigError(
                    f"{place(key)}: {flag} is already set at {first_written[same]}. Keep one."
                )
            first_written[same] = place(key)
        entries[flag] = place(key), value
    return entries


def read_scalar(layer: SettingsSource, key: str, text: str, origin: str) -> None:
    """As if a YAML file had the line `key: "text"`."""
    _read_entry(layer, key, yaml.ScalarNode(_Loader.DEFAULT_SCALAR_TAG, text), origin)


def _read_entry(layer: SettingsSource, key: str, node: yaml.Node, origin: str) -> None:
    option = find_option(key, origin)
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    texts = [_text(item, origin) for item in items if item.tag != _NULL]
    if not texts or (texts == [""] and not (option and option.secret)):
        return
    truth = _truth(node)
    if option:
        _read_option(layer, option, key, texts, truth, origin)
    elif truth is None or "." in key:
        words = texts if truth is None else [json.dumps(truth)]
        dashed = len(words) == 1 and re.match(r"-\D", words[0])  # would be taken for a flag
        args = (f"--{key}={words[0]}",) if dashed else (f"--{key}", *words)
        layer.engine_flags.append(EngineFlag(args, origin))
    else:
        positive = key.removeprefix("no-")
        on = truth == (key == positive)
        layer.engine_flags.append(EngineFlag((f"--{'' if on else 'no-'}{positive}",), origin))


def _read_option(
    layer: SettingsSource,
    option: Option,
    key: str,
    texts: list[str],
    truth: bool | None,
    origin: str,
) -> None:
    if option.name in (*COMMAND_LINE_ONLY, "config"):
        raise ConfigError(f"{origin}: --{key} works only on the command line.")
    if key.startswith("no-"):
        if truth is None:
            raise ConfigError(f"{origin}: {key} must be true or false.")
        texts = [str(not truth)]
    elif option.arity != "switch" and truth is not None:
        raise ConfigError(
            f"{origin}: {key} takes {option.metavar}, not true or false. Empty means unset."
        )
    layer.set(option, texts, origin)


def _truth(node: yaml.Node) -> bool | None:
    if isinstance(node, yaml.ScalarNode):
        word = node.value.lower()
        if node.tag == _BOOL or word in ("true", "false"):
            return word in ("true", "yes", "on")
    return None


def _text(node: yaml.Node, origin: str) -> str:
    if isinstance(node, yaml.ScalarNode):
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise ConfigError(f"{origin}: the tag {node.tag} is not supported. Quote the value.")
        return str(node.value)
    try:
        return json.dumps(_Loader("").construct_document(node), default=str, ensure_ascii=False)
    except (TypeError, ValueError, LookupError, AttributeError) as error:  # as for `!!int a`
        raise ConfigError(f"{origin}: this value cannot be passed as JSON: {error}.") from error


def _explain(name: str, text: str, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    message = f"{name}:{line}: broken YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line + 1 != line:
        message += f", {error.context} that starts on line {error.context_mark.line + 1}"
    if mark and text[mark.index : mark.index + 1] == "\t":
        return f"{message}. Use spaces in place of tabs."
    return f"{message}. Check the indentation, quotes and brackets there."
