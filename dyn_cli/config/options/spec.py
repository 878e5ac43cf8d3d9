"""The declaration of one option: its spellings, its value, its scope and its commands."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from dyn_cli.core.sizes import format_size

CommandName = Literal["serve", "run", "frontend", "worker", "check", "verify", "doctor"]
"""The commands whose options come from the option table. typer parses the other commands."""

OptionScope = Literal["server", "pool"]


@dataclass(frozen=True, slots=True)
class Option:
    """One of dyn's own settings, which a flag, an environment variable or a YAML key can set."""

    name: str
    """The long flag without its dashes, which is also the YAML key."""
    metavar: str = ""
    """The placeholder for the value in the help. A switch has none."""
    parse: Callable[[str], Any] = str.strip
    """Converts the user's text to the value. It raises `ValueError` if the text is invalid."""
    default: Any = None
    _: KW_ONLY
    help: str
    scope: OptionScope
    """A `pool` option can differ between the pools of a YAML file, and `dyn reload` can change it.
    A `server` option has one value for as long as the server runs."""
    commands: frozenset[CommandName]
    """The commands that accept the flag. The others reject the flag, but tolerate the YAML key and
    the environment variable, so that one file can configure both frontends and workers."""
    arity: Literal["one", "many", "switch"] = "one"
    aliases: tuple[str, ...] = ()
    """Other names for the flag, usually those of an engine's own server."""
    common: bool = False
    """`--help` lists the common options, and `--help-all` adds the rest."""
    secret: bool = False
    """The value is masked in `--dry-run`, and kept out of child processes' command lines."""
    command_line_only: bool = False
    """The option has no environment variable and no YAML key."""
    multi_node_only: bool = False
    """`dyn serve` accepts the flag only together with `--dyn-ray`."""
    default_allowed_anywhere: bool = False
    """A pool or a `dyn worker` may set this frontend option, but only to its default. Such options
    often arrive among an engine's flags, in a command line copied from the engine's own server."""

    @property
    def env_var(self) -> str:
        """The name of the environment variable that sets the option."""
        # Kubernetes sets DYN_PORT for any service named dyn, so that name cannot be used.
        name = f"http-{self.name}" if self.name in ("host", "port") else self.name
        return "DYN_" + name.removeprefix("dyn-").upper().replace("-", "_")

    @property
    def default_text(self) -> str | None:
        """The default as a user would type it, or None if the option is unset or off by default."""
        if self.arity == "switch":
            return "on" if self.default else None
        if self.arity == "many":
            return " ".join(self.default) or None
        if self.default in (None, ""):
            return None
        return format_size(self.default) if self.metavar == "SIZE" else str(self.default)
