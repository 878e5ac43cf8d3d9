"""The table of dyn's own options. Parsing, help and `--dry-run` all come from it."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from dyn_cli.config import values
from dyn_cli.core.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, slots=True)
class Option:
    name: str
    """The long flag without its dashes, which is also the YAML key."""
    metavar: str
    help: str
    parse: Callable[[str], Any] = values.word
    default: Any = None
    arity: Literal["one", "many", "switch"] = "one"
    aliases: tuple[str, ...] = ()
    secret: bool = False

    @property
    def variable(self) -> str:
        # Kubernetes sets DYN_PORT for any service named dyn.
        name = f"http-{self.name}" if self.name in ("host", "port") else self.name
        return "DYN_" + name.removeprefix("dyn-").upper().replace("-", "_")


def _switch(name: str, summary: str, default: bool | None = False) -> Option:
    return Option(name, "", summary, values.boolean, default, "switch")


def _seconds(name: str, summary: str, default: float, least: float = 0) -> Option:
    return Option(name, "SECONDS", summary, values.seconds(least), default)


def _count(name: str, summary: str, default: int, least: int = 1, most: int = 2**31) -> Option:
    return Option(name, "N", summary, values.integer(least, most), default)


def _bytes(name: str, summary: str, default: int) -> Option:
    return Option(name, "SIZE", summary, values.buffer_size, default)


# fmt: off
GROUPS: dict[str, tuple[Option, ...]] = {
    "Model and engine": (
        Option("model", "MODEL", "A Hugging Face name or a folder.", default=DEFAULT_MODEL,
               aliases=("model-path", "model-tag")),
        Option("backend", "NAME", "One that `dyn backends` lists. Default: the best one installed.",
               lambda text: text.strip().lower()),
        Option("served-model-name", "NAME...", "The names that clients use. Default: MODEL.",
               default=(), arity="many"),
        Option("revision", "REV", "The model's branch, tag or commit.", aliases=("hf-revision",)),
        Option("tokenizer", "MODEL", "Take the tokenizer from another model.",
               aliases=("tokenizer-path",)),
        Option("tokenizer-revision", "REV", "The tokenizer's branch, tag or commit."),
        Option("tokenizer-mode", "MODE", "auto, or one of the engine's, such as mistral.",
               default="auto"),
        Option("download-dir", "DIR", "Where models are cached.", values.path),
        Option("hf-token", "TOKEN", "The Hugging Face token. HF_TOKEN keeps it out of `ps`.",
               secret=True),
        _switch("trust-remote-code", "Let the engine run code that comes with the model."),
    ),
    "Prompts and sampling": (
        Option("chat-template", "FILE", "A Jinja file, or the template itself.", str),
        Option("hf-chat-template-name", "NAME", "Pick one of the model's named chat templates."),
        Option("chat-template-content-format", "FORMAT",
               "How the chat template gets a message's content: auto, string, or openai (a list).",
               values.choice("auto", "string", "openai"), "auto"),
        Option("default-chat-template-kwargs", "JSON", "Template variables for every request.",
               values.json_object),
        Option("generation-config", "SOURCE",
               "Default sampling: auto (the model's), vllm (neutral) or a folder.", default="auto"),
        Option("override-generation-config", "JSON", "Changes to the default sampling.",
               values.json_object),
        Option("preferred-sampling-params", "JSON",
               "SGLang's flag for changes to the default sampling. A request may override each.",
               values.json_object),
        Option("sampling-defaults", "SOURCE",
               "SGLang's flag for default sampling: model, or openai for --generation-config vllm.",
               values.choice("model", "openai"), "model"),
        _count("max-logprobs", "The most top logprobs that a request may ask for; -1 is no limit.",
               20, -1),
        _switch("allow-auto-truncate", "Cut a prompt or max_tokens that exceeds the context."),
    ),
    "Processing": (
        Option("tool-call-parser", "NAME", "The model's format for tool calls, or none.",
               default="auto", aliases=("tool-parser",)),
        Option("reasoning-parser", "NAME", "The model's format for reasoning, or none.",
               default="auto"),
        Option("tool-parser-plugin", "FILE", "A Python file or module with vLLM tool parsers."),
        Option("reasoning-parser-plugin", "FILE",
               "A Python file or module with vLLM reasoning parsers."),
        _switch("enable-log-outputs", "Log the text that each request generates."),
        _switch("enable-log-deltas", "With --enable-log-outputs, also log each delta.", True),
        _switch("enable-auto-tool-choice", "Take requests with tools. On unless negated.", True),
        _switch("dyn-stop-in-reasoning", "Let stop strings match inside reasoning too."),
        _switch("dyn-backend-preprocessor",
                "Use the engine's own code. Unset: only if dyn's cannot handle the model.", None),
        _switch("dyn-backend-postprocessor", "The same for the other stage.", None),
        Option("dyn-preprocessor", "MODULE:FACTORY", "Use your own.", values.factory),
        Option("dyn-postprocessor", "MODULE:FACTORY", "Use your own.", values.factory),
        Option("dyn-preprocessor-helpers", "N", "Processes for a preprocessor that is not dyn's.",
               values.integer(1, 64), 1),
        Option("dyn-token-cache-size", "SIZE", "For the token ids of recent messages; 0 is off.",
               values.size, 32 * 2**20),
        Option("dyn-grammar-backend", "NAME", "For shapes: auto, xgrammar or llguidance.",
               values.choice("auto", "xgrammar", "llguidance"), "auto"),
        Option("dyn-grammar-timeout", "SECONDS", "How long a grammar may take to compile.",
               values.seconds(0.1), 10),
    ),
    "Process tree": (
        Option("dyn-workers", "N", "Copies of the engine.", values.integer(1, 1024), 1),
        Option("dyn-gpus", "GPU...",
               "The GPUs for these workers, such as 0,1. Workers that get the same GPU share it.",
               values.gpu_list, (), "many"),
        Option("dyn-frontends", "N", "Frontend processes, on one port.",
               values.integer(1, 64), 1),
        Option("api-server-count", "N", "The engines' name for --dyn-frontends.",
               values.integer(1, 64), 1,
               aliases=("asc", "tokenizer-worker-num", "num-serve-frontends")),
        Option("dyn-router", "POLICY", "kv, round-robin, least-loaded or random.",
               values.choice("kv", "round-robin", "least-loaded", "random"), "kv"),
        Option("dyn-python", "PATH", "The interpreter, or environment, that has the engine."),
        Option("dyn-ready-file", "PATH", "Gets the URL and pid once every worker can serve.",
               values.path),
        Option("dyn-name", "NAME", "For `dyn status`, `dyn stop` and so on. Default: port-PORT.",
               values.name),
        _switch("dyn-detach", "Return once it is ready, and leave it running."),
        Option("dyn-log-format", "FORMAT", "text or json.", values.choice("text", "json"), "text"),
        _switch("dyn-log-speculation", "Log each request's speculative acceptance."),
    ),
    "Failures": (
        _seconds("dyn-startup-timeout", "How long a worker may take to start.", 1800, 0.1),
        _seconds("dyn-stall-timeout", "Silence after which a process counts as dead.", 10, 1),
        _seconds("dyn-progress-timeout", "The same for an engine that has work.", 300, 1),
        _seconds("dyn-drain-timeout", "How long open requests may run after a stop.", 30),
        _seconds("dyn-wait-timeout", "How long a request waits for a worker's restart.", 600),
        _count("dyn-max-tries", "Workers that may die under one request.", 3),
        _count("dyn-max-restarts", "Restarts in a row before a process is given up.", 5, 0),
        _seconds("dyn-crash-window", "Serving for this long ends such a row.", 60),
    ),
    "Limits": (
        _count("dyn-max-queue", "Answers that wait for their first token.", 8192),
        _bytes("dyn-max-body-size", "Of a request.", 32 * 2**20),
        _bytes("dyn-max-header-size", "Of its URL and headers.", 64 * 2**10),
        _count("dyn-max-json-depth", "Levels in its body.", 128, 4, 200),
        _count("dyn-max-json-values", "Values in its body, token ids included.", 2**21),
        _count("dyn-max-messages", "Messages in a request.", 20_000),
        _count("dyn-max-tools", "Tools in a request.", 2048),
        _count("dyn-max-stops", "Stop strings in a request.", 256),
        _count("dyn-max-n", "Answers to a request: n times its prompts.", 1024),
        _seconds("dyn-header-timeout", "Time to send the headers.", 60, 0.1),
        _seconds("dyn-body-timeout", "Time to send the body, or to read on.", 300, 0.1),
        _bytes("dyn-max-stream-buffer", "What is held for a slow reader.", 8 * 2**20),
    ),
    "KV cache tiers": (
        Option("dyn-kv-host-size", "SIZE",
               "Host memory for evicted blocks, such as 32GiB. With a disk tier: 4GiB.",
               values.size),
        Option("dyn-kv-disk-size", "SIZE", "The same on disk, where they survive a restart.",
               values.size),
        Option("dyn-kv-disk-dir", "DIR", "A folder for them on a local disk.", values.path),
        Option("dyn-kv-host-blocks", "N", "Overrides the size: blocks for each rank.",
               values.integer(1, 2**31)),
        Option("dyn-kv-disk-blocks", "N", "Overrides the size: blocks in the folder.",
               values.integer(1, 2**31)),
    ),
    "HTTP": (
        Option("host", "HOST", "The address to listen on.", default="127.0.0.1"),
        Option("port", "PORT", "0 picks a free one.", values.integer(0, 65535), 8000),
        Option("uds", "PATH", "Listen on this Unix socket, and not on a port.", values.path),
        Option("api-key", "KEY...", "Require one of these keys. Default: VLLM_API_KEY, if set.",
               default=(), arity="many", secret=True),
        Option("dyn-api-key-file", "FILE", "More such keys, one on each line.", values.path),
        Option("ssl-certfile", "FILE", "Serve HTTPS with this certificate.", values.path),
        Option("ssl-keyfile", "FILE", "The certificate's private key.", values.path),
        Option("ssl-keyfile-password", "TEXT", "The password of an encrypted --ssl-keyfile.", str,
               secret=True),
        Option("ssl-ca-certs", "FILE", "The authorities that may sign clients' certificates.",
               values.path),
        _count("ssl-cert-reqs", "Client certificates: 0 is none, 1 optional, 2 required.", 0, 0, 2),
        Option("ssl-ciphers", "LIST", "The cipher suites for TLS 1.2, in OpenSSL's format."),
        _switch("enable-ssl-refresh", "Reload the certificate files when they change."),
        Option("root-path", "PATH", "The prefix under which a proxy serves dyn.", default="",
               aliases=("fastapi-root-path",)),
        Option("allowed-origins", "ORIGIN...", "Origins that browsers may call from.",
               default=(), arity="many"),
        Option("allowed-methods", "METHOD...", "Methods they may use.", default=("*",),
               arity="many"),
        Option("allowed-headers", "HEADER...", "Headers they may send.", default=("*",),
               arity="many"),
        _switch("allow-credentials", "Let them send cookies."),
        _switch("dyn-strict-fields", "Refuse requests that have unknown fields."),
        _switch("dyn-tgi-compat", "Answer /invocations in TGI's form."),
        Option("dyn-lmi-formatter", "NAME", "json, or for /invocations to stream: jsonlines, sse.",
               values.choice("json", "jsonlines", "sse"), "json"),
    ),
    "Requests and responses": (
        Option("response-role", "ROLE", "The role of the message in a chat completion.",
               default="assistant"),
        _switch("return-tokens-as-token-ids", "Show tokens in logprobs as token_id:N by default."),
        _switch("enable-force-include-usage", "Put usage in every chunk of a streamed completion."),
        _switch("stream-response-default-include-usage",
                "End every streamed completion with a usage chunk."),
        _seconds("sse-keep-alive-interval",
                 "Send an SSE comment when a stream has been idle this long; 0 is never.", 0),
        Option("fingerprint-mode", "MODE", "The system_fingerprint: none, full, hash or custom.",
               values.choice("none", "full", "hash", "custom"), "none"),
        Option("fingerprint-value", "TEXT", "The fingerprint for --fingerprint-mode custom."),
        Option("reasoning-effort-map", "JSON",
               'Replace the reasoning efforts that clients send, as in {"medium": "low"}.',
               values.string_map),
        Option("tool-strict-level", "LEVEL",
               "Enforce every tool call's name (function) or also its arguments (parameter).",
               values.choice("auto", "function", "parameter"), "auto"),
        _switch("trust-request-chat-template", "Let a request bring its own chat_template."),
        _switch("enable-tokenizer-info-endpoint", "Serve GET /tokenizer_info."),
        Option("max-tokenize-tokens", "N",
               "The most tokens for /tokenize and /detokenize; 0 is no limit.",
               values.integer(-(2**31), 2**31)),
    ),
    "Several machines": (
        Option("dyn-ray", "ADDRESS", "Place the workers on this Ray cluster: HOST:PORT or auto.",
               values.ray_address),
        _seconds("dyn-placement-timeout", "How long a worker waits for room there.", 20, 1),
        Option("dyn-discovery", "URL", "Where workers register: etcd://HOST:PORT/NAME.",
               values.without_password),
        Option("dyn-link-secret", "TEXT", "Shared by workers and frontends.", secret=True),
        Option("dyn-link-secret-file", "FILE", "Holds the secret of links between hosts.",
               values.path),
        Option("dyn-link-host", "HOST", "Where workers listen.", default="127.0.0.1"),
        Option("dyn-link-port", "PORT", "The first port that they try. Default: any.",
               values.integer(0, 65535), 0),
        Option("dyn-link-advertise", "HOST", "Where frontends reach them, if that differs.",
               values.bare_host),
        Option("dyn-link-certfile", "FILE", "Workers' certificate, for TLS.", values.path),
        Option("dyn-link-keyfile", "FILE", "Its private key.", values.path),
        Option("dyn-link-cafile", "FILE", "The authority that frontends trust.", values.path),
        Option("dyn-etcd-password", "TEXT", "For the USER@ in the URL.", str, secret=True),
        Option("dyn-etcd-cafile", "FILE", "The authority of etcd's certificate.", values.path),
        Option("dyn-etcd-certfile", "FILE", "A client certificate for etcd.", values.path),
        Option("dyn-etcd-keyfile", "FILE", "Its private key.", values.path),
    ),
    "This command": (
        Option("config", "FILE", "YAML with long flag names as keys, or serving.properties."),
        _switch("dry-run", "Print the resolved settings and start nothing."),
        _switch("json", "Print the result as JSON; for serve, that of a dry run or of detaching."),
    ),
}
# fmt: on

OPTIONS = {option.name: option for group in GROUPS.values() for option in group}
COMMAND_LINE_ONLY = ("dry-run", "json")
NOT_FOR_VERIFY = (
    "dyn-discovery",
    "host",
    "port",
    "uds",
    "dyn-ready-file",
    "dyn-max-restarts",
    "dyn-detach",
    "dyn-log-format",
    "dry-run",
)
POOL_OPTIONS = frozenset(
    [option.name for title in list(GROUPS)[:3] for option in GROUPS[title]]
    + ["dyn-workers", "dyn-gpus", "dyn-python", "dyn-log-speculation"]
) - {"dyn-token-cache-size"}
"""The others are the whole tree's."""
COMMON_OPTIONS = frozenset(
    """model backend served-model-name revision trust-remote-code chat-template tool-call-parser
    reasoning-parser dyn-backend-preprocessor dyn-backend-postprocessor dyn-grammar-backend
    dyn-workers dyn-gpus dyn-frontends dyn-router dyn-python dyn-ready-file dyn-name dyn-detach
    dyn-stall-timeout dyn-kv-host-size dyn-kv-disk-size dyn-kv-disk-dir host port api-key config
    dyn-ray dyn-discovery dyn-link-host dyn-link-secret-file dry-run json""".split()  # noqa: SIM905
)
CHECK_OPTIONS = frozenset(
    """model backend revision tokenizer tokenizer-revision tokenizer-mode download-dir
    trust-remote-code chat-template default-chat-template-kwargs tool-call-parser reasoning-parser
    hf-token hf-chat-template-name chat-template-content-format tool-parser-plugin
    reasoning-parser-plugin dyn-python config json""".split()  # noqa: SIM905
)
DEFAULT_ALLOWED_ANYWHERE = frozenset(
    """api-server-count dyn-frontends response-role fingerprint-mode sse-keep-alive-interval
    ssl-cert-reqs enable-ssl-refresh return-tokens-as-token-ids enable-force-include-usage
    stream-response-default-include-usage trust-request-chat-template
    enable-tokenizer-info-endpoint""".split()  # noqa: SIM905
)
"""Frontend options that arrive among an engine's flags, so pools and workers take their default."""

_BY_SPELLING = {name: o for o in OPTIONS.values() for name in (o.name, *o.aliases)}


def _named(*prefixes: str) -> set[str]:
    return {name for name in OPTIONS if name.startswith(prefixes)}


_ETCD = _named("dyn-discovery", "dyn-etcd-")
_RAY = _named("dyn-ray", "dyn-placement-")
_LISTENING = _named("dyn-link-host", "dyn-link-advertise")
_WORKERS = (
    POOL_OPTIONS - _named("dyn-python", "dyn-preprocessor")
    | _LISTENING
    | _named("dyn-kv-", "dyn-progress-", "dyn-link-port", "dyn-link-certfile", "dyn-link-keyfile")
)
_FRONTEND_GROUPS = ("Limits", "HTTP", "Requests and responses")
_FRONTENDS = {option.name for title in _FRONTEND_GROUPS for option in GROUPS[title]} | _named(
    "api-server-count",
    *("dyn-frontends", "dyn-router", "dyn-token-cache-", "dyn-wait-", "dyn-max-tries"),
    *("dyn-link-cafile", "dyn-preprocessor-helpers"),
)
ROLE_OPTIONS = {
    "serve": OPTIONS.keys() - _ETCD - _LISTENING,
    "frontend": OPTIONS.keys() - _RAY - _WORKERS,
    "worker": OPTIONS.keys() - _RAY - _FRONTENDS,
}


def is_dyn_option(name: str) -> bool:
    return name in _BY_SPELLING


def find_option(name: str, where: str) -> Option | None:
    """The option that a dashed name spells or negates; None if the name is the engine's."""
    positive = name.removeprefix("no-")
    if option := _BY_SPELLING.get(name):
        return option
    if (option := _BY_SPELLING.get(positive)) and option.arity == "switch":
        return option
    if positive.lower() == "dyn" or positive.lower().startswith("dyn-"):
        typed = positive.lower()
        near = difflib.get_close_matches(typed, OPTIONS, 1) if typed != "dyn" else ["dyn-workers"]
        fix = f"Did you mean --{near[0]}?" if near else "`dyn serve --help` lists the options."
        raise ConfigError(f"{where}: --{name} is not an option of dyn. {fix}")
    return None
