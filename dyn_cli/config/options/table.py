"""The table of dyn's own options, grouped as `--help` shows them.

A group is only a heading. Each option declares its own scope and commands.
"""

from functools import partial

from dyn_cli.config import values
from dyn_cli.config.options.spec import CommandName, Option
from dyn_cli.config.tracing import parse_endpoint
from dyn_cli.config.values import IntRange, OneOf, SecondsAtLeast

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# `dyn run`, `dyn verify` and `dyn doctor` start or inspect a `dyn serve`, so they take its options.
_SERVE: frozenset[CommandName] = frozenset({"serve", "run", "verify", "doctor"})
_FRONTEND: frozenset[CommandName] = frozenset({"frontend"})
_WORKER: frozenset[CommandName] = frozenset({"worker"})
_CHECK: frozenset[CommandName] = frozenset({"check"})

_switch = partial(Option, parse=values.parse_bool, default=False, arity="switch")

# fmt: off
_MODEL = (
    Option("model", "MODEL", default=DEFAULT_MODEL, aliases=("model-path", "model-tag"),
           scope="pool", commands=_SERVE | _WORKER | _CHECK, common=True,
           help="The model to serve: a Hugging Face repository name, a local directory, a GGUF "
                "file, or a repository and a GGUF quantization such as org/repo:Q4_K_M."),
    Option("backend", "NAME", values.parse_lowercase,
           scope="pool", commands=_SERVE | _WORKER | _CHECK, common=True,
           help="The inference engine: vllm, sglang, trtllm, transformers, llamacpp, sim, or a "
                "plug-in that `dyn backends` lists. If unset, dyn picks llamacpp for a GGUF "
                "model, and otherwise the best one that is installed."),
    Option("served-model-name", "NAME...", default=(), arity="many",
           scope="pool", commands=_SERVE | _WORKER, common=True,
           help="The names by which clients request the model. If unset, the name is MODEL."),
    Option("revision", "REV", aliases=("hf-revision",),
           scope="pool", commands=_SERVE | _WORKER | _CHECK, common=True,
           help="The branch, tag or commit of the model's Hugging Face repository."),
    Option("tokenizer", "MODEL", aliases=("tokenizer-path",),
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="Load the tokenizer and the chat template from this repository or directory "
                "instead of the model's."),
    Option("tokenizer-revision", "REV",
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="The branch, tag or commit of the tokenizer's Hugging Face repository."),
    Option("tokenizer-mode", "MODE", default="auto",
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="How to load the tokenizer: auto and hf read tokenizer.json. Any other mode, such "
                "as mistral, is handled by the engine."),
    Option("allowed-media-domains", "HOST...", default=(), arity="many",
           scope="pool", commands=_SERVE | _WORKER,
           help="The only hosts from which requests may load media. These hosts may have private "
                "addresses. If unset, every host with a public address is allowed."),
    Option("allowed-local-media-path", "DIR", values.parse_path,
           scope="pool", commands=_SERVE | _WORKER,
           help="The directory from which requests may load media with file:// URLs. If unset, "
                "they may load no local file."),
    Option("download-dir", "DIR", values.parse_path,
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="The directory for downloaded models. If unset, dyn uses the Hugging Face cache."),
    Option("hf-token", "TOKEN", secret=True,
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="The Hugging Face access token, for gated or private models. Prefer the HF_TOKEN "
                "environment variable, which does not show in the process list."),
    _switch("trust-remote-code",
           scope="pool", commands=_SERVE | _WORKER | _CHECK, common=True,
           help="Allow the engine to run Python code from the model's repository."),
)

_PROMPTS = (
    Option("chat-template", "FILE", str,
           scope="pool", commands=_SERVE | _WORKER | _CHECK, common=True,
           help="Replace the model's chat template with this Jinja file or template text."),
    Option("hf-chat-template-name", "NAME",
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="Select a chat template by name, for a model that ships several."),
    Option("chat-template-content-format", "FORMAT", OneOf("auto", "string", "openai"), "auto",
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="How the chat template receives a message's content: string, openai (a list of "
                "parts), or auto to detect that from the template."),
    Option("default-chat-template-kwargs", "JSON", values.parse_json_object,
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="Variables for the chat template. A request's chat_template_kwargs override them."),
    _switch("dyn-allow-control-tokens",
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="Encode text such as <|im_end|> in user messages, tool results and tool "
                "definitions as the control token that it spells, instead of as plain characters."),
    Option("generation-config", "SOURCE", default="auto",
           scope="pool", commands=_SERVE | _WORKER,
           help="Where default sampling parameters come from: auto (the model's "
                "generation_config.json), vllm (neutral values), or a directory with such a file."),
    Option("override-generation-config", "JSON", values.parse_json_object,
           scope="pool", commands=_SERVE | _WORKER,
           help='Override default sampling parameters, as in {"temperature": 0.5}. A '
                "max_new_tokens here is a cap on every response."),
    Option("preferred-sampling-params", "JSON", values.parse_json_object,
           scope="pool", commands=_SERVE | _WORKER,
           help="Override default sampling parameters, as SGLang's flag of this name does. A "
                "request may override each of them, including max_new_tokens."),
    Option("sampling-defaults", "SOURCE", OneOf("model", "openai"), "model",
           scope="pool", commands=_SERVE | _WORKER,
           help="Where default sampling parameters come from, in SGLang's spelling: model, or "
                "openai, which means --generation-config vllm."),
    Option("max-logprobs", "N", IntRange(-1), 20,
           scope="pool", commands=_SERVE | _WORKER,
           help="The maximum number of top logprobs per token that a request may ask for. -1 means "
                "no limit."),
    _switch("allow-auto-truncate",
           scope="pool", commands=_SERVE | _WORKER,
           help="Truncate a prompt or max_tokens that exceeds the context length, instead of "
                "rejecting the request."),
)

_PROCESSING = (
    Option("tool-call-parser", "NAME", default="auto", aliases=("tool-parser",),
           scope="pool", commands=_SERVE | _WORKER | _CHECK, common=True,
           help="The format in which the model writes tool calls, such as hermes. auto detects the "
                "format or derives it from the chat template, and none turns tool calling off."),
    Option("reasoning-parser", "NAME", default="auto",
           scope="pool", commands=_SERVE | _WORKER | _CHECK, common=True,
           help="The format in which the model writes its reasoning, such as qwen3. auto detects "
                "the format, and none leaves the reasoning in the content."),
    Option("tool-parser-plugin", "FILE",
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="A Python file or module that registers vLLM tool call parsers."),
    Option("reasoning-parser-plugin", "FILE",
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="A Python file or module that registers vLLM reasoning parsers."),
    _switch("enable-log-outputs",
           scope="pool", commands=_SERVE | _WORKER,
           help="Log the text that each request generates."),
    _switch("enable-log-deltas", default=True,
           scope="pool", commands=_SERVE | _WORKER,
           help="Also log each streamed delta when --enable-log-outputs is on."),
    _switch("enable-auto-tool-choice", default=True,
           scope="pool", commands=_SERVE | _WORKER,
           help="Accept requests that have tools. --no-enable-auto-tool-choice rejects them."),
    _switch("dyn-stop-in-reasoning",
           scope="pool", commands=_SERVE | _WORKER,
           help="Match stop strings in the model's reasoning too, not only in its content."),
    _switch("dyn-backend-preprocessor", default=None,
           scope="pool", commands=_SERVE | _WORKER, common=True,
           help="Apply the chat template and tokenize with the engine's code. If unset, the "
                "engine's code is used only when dyn's does not support the model."),
    _switch("dyn-backend-postprocessor", default=None,
           scope="pool", commands=_SERVE | _WORKER, common=True,
           help="Detokenize and parse tool calls and reasoning with the engine's code. If unset, "
                "the engine's code is used only when dyn's does not support the model."),
    Option("dyn-preprocessor", "MODULE:FACTORY", values.parse_factory,
           scope="pool", commands=_SERVE | _FRONTEND | _WORKER,
           help="Use a custom preprocessor, built by this function of a Python module or file."),
    Option("dyn-postprocessor", "MODULE:FACTORY", values.parse_factory,
           scope="pool", commands=_SERVE | _WORKER,
           help="Use a custom postprocessor, built by this function of a Python module or file."),
    Option("dyn-preprocessor-helpers", "N", IntRange(1, 64), 1,
           scope="pool", commands=_SERVE | _FRONTEND,
           help="The number of helper processes that run the engine's preprocessor or a custom "
                "one. Each handles one request at a time."),
    Option("dyn-token-cache-size", "SIZE", values.parse_size, 64 * 2**20,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The memory for caching the rendered text and the token ids of recent chat "
                "messages, per frontend and model. 0 turns the cache off."),
    Option("dyn-grammar-backend", "NAME", OneOf("auto", "xgrammar", "llguidance"), "auto",
           scope="pool", commands=_SERVE | _WORKER, common=True,
           help="The library that enforces structured output: auto, xgrammar or llguidance."),
    Option("dyn-grammar-timeout", "SECONDS", SecondsAtLeast(0.1), 10,
           scope="pool", commands=_SERVE | _WORKER,
           help="Reject a request whose schema or grammar takes longer than this many seconds to "
                "compile."),
)

_PROCESSES = (
    Option("dyn-workers", "N", values.parse_workers, 1,
           scope="pool", commands=_SERVE | _WORKER, common=True,
           help="The number of workers. Each runs its own copy of the engine and the model. A "
                "range such as 1..8 turns on autoscaling, and with 0..N the model is loaded on "
                "demand."),
    Option("dyn-prefill-workers", "N", values.parse_optional_workers, 0,
           scope="pool", commands=_SERVE | _WORKER, common=True,
           help="Add this many workers that only compute long prompts, and hand the KV cache to "
                "those of --dyn-workers. A range such as 1..4 turns on autoscaling."),
    Option("dyn-role", "ROLE", OneOf("both", "prefill", "decode"),
           scope="pool", commands=_SERVE | _WORKER,
           help="The workers' part in the prefill/decode split: prefill, decode or both. If unset, "
                "it is both, unless the engine's own flags name a role."),
    Option("dyn-min-split-tokens", "N", IntRange(0), 512,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Send a prompt to a prefill worker only if its decode worker lacks at least this "
                "many of its tokens."),
    Option("dyn-idle-timeout", "SECONDS", SecondsAtLeast(0.1), 300,
           scope="pool", commands=_SERVE,
           help="With --dyn-workers 0..N, unload the model after this long without a request. "
                "Minutes can be written as 5m."),
    Option("dyn-target-utilization", "SHARE", values.parse_share, 0.7,
           scope="server", commands=_SERVE | _FRONTEND,
           help="How busy autoscaling keeps the workers. A lower share leaves more room for "
                "bursts, and costs more workers."),
    Option("dyn-scale-down-delay", "SECONDS", SecondsAtLeast(1), 120,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Remove a worker only after the load has not needed it for this long, or for "
                "twice the time that a worker takes to start if that is longer."),
    Option("dyn-record-trace", "FILE", values.parse_path,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Append each request's time, lengths and block hashes to this file, for `dyn "
                "replay`. The file holds no text."),
    Option("dyn-gpus", "GPU...", values.parse_gpu_list, (), arity="many",
           scope="pool", commands=_SERVE | _WORKER, common=True,
           help="The GPUs for the workers, by index or UUID, such as 0,1. Workers that get the "
                "same GPU share it. If unset, dyn picks free GPUs."),
    Option("dyn-frontends", "N", IntRange(1, 64), 1,
           scope="server", commands=_SERVE | _FRONTEND, common=True, default_allowed_anywhere=True,
           help="The number of frontend processes, which serve HTTP on one shared port. If "
                "unset, dyn starts one, and adds more while they are busy and cores are free."),
    Option("api-server-count", "N", IntRange(1, 64), 1,
           aliases=("asc", "tokenizer-worker-num", "num-serve-frontends"),
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="The number of frontend processes, in the engines' spelling of --dyn-frontends."),
    Option("dyn-max-output-delay", "SECONDS", SecondsAtLeast(0), 0.03,
           scope="server", commands=_SERVE | _FRONTEND,
           help="While a frontend is busy, workers may hold a token this long, to send it together "
                "with its sequence's next tokens. 0 always sends each token at once."),
    Option("dyn-router", "POLICY", OneOf("kv", "round-robin", "least-loaded", "random"), "kv",
           scope="server", commands=_SERVE | _FRONTEND, common=True,
           help="How requests are routed to workers: kv (by cached prefix and load), round-robin, "
                "least-loaded or random."),
    Option("dyn-python", "PATH",
           scope="pool", commands=_SERVE | _FRONTEND | _WORKER | _CHECK, common=True,
           help="The Python interpreter or virtual environment in which the engine is installed. "
                "If unset, dyn uses its own."),
    Option("dyn-ready-file", "PATH", values.parse_path,
           scope="server", commands=(_SERVE | _FRONTEND | _WORKER) - {"verify"}, common=True,
           help="Write the server's URL and pid to this JSON file once every worker is ready."),
    Option("dyn-name", "NAME", values.parse_name,
           scope="server", commands=_SERVE | _FRONTEND | _WORKER, common=True,
           help="The name by which `dyn status`, `dyn stop` and other commands find the server. If "
                "unset, the name is port-PORT."),
    _switch("dyn-detach",
           scope="server", commands=(_SERVE | _FRONTEND | _WORKER) - {"run", "verify"}, common=True,
           help="Return once the server is ready, and leave it running in the background."),
    Option("dyn-log-format", "FORMAT", OneOf("text", "json"), "text",
           scope="server", commands=(_SERVE | _FRONTEND | _WORKER) - {"verify"},
           help="The format of the log: text, or json for one JSON object per line."),
    Option("dyn-log-level", "LEVEL", OneOf("info", "warning", "error"), "info",
           scope="server", commands=(_SERVE | _FRONTEND | _WORKER) - {"verify"},
           help="The least severe lines that the log shows, of dyn and of the engine: info, "
                "warning or error. --dyn-log-requests alone chooses the lines for requests."),
    Option("dyn-log-requests", "WHICH", OneOf("failed", "all", "none"), "failed",
           scope="server", commands=_SERVE | _FRONTEND,
           help="The requests that get a line in the log: failed, all or none. No line has a "
                "request's text."),
    Option("dyn-log-max-size", "SIZE", values.parse_buffer_size, 64 * 2**20,
           scope="server", commands=(_SERVE | _FRONTEND | _WORKER) - {"verify"},
           help="The size at which the log of a server with --dyn-detach is rotated. Three older "
                "logs are kept."),
    Option("otlp-traces-endpoint", "URL", parse_endpoint,
           scope="pool", commands=_SERVE | _FRONTEND | _WORKER | _CHECK,
           help="Send OpenTelemetry traces to this OTLP endpoint, from dyn and from the engine. "
                "dyn's own spans need the otel extra."),
    _switch("dyn-log-speculation",
           scope="pool", commands=_SERVE | _WORKER,
           help="Log how many draft tokens speculative decoding accepted for each request."),
)

_FAULT_TOLERANCE = (
    Option("dyn-startup-timeout", "SECONDS", SecondsAtLeast(0.1), 1800,
           scope="server", commands=_SERVE | _FRONTEND | _WORKER,
           help="Fail a worker that is not ready this many seconds after it was started. "
                "Downloading the model does not count."),
    Option("dyn-stall-timeout", "SECONDS", SecondsAtLeast(1), 10,
           scope="server", commands=_SERVE | _FRONTEND | _WORKER, common=True,
           help="Treat a worker or frontend as dead when it has not responded for this many "
                "seconds."),
    Option("dyn-progress-timeout", "SECONDS", SecondsAtLeast(1), 300,
           scope="server", commands=_SERVE | _WORKER,
           help="Restart a worker whose engine has requests but has made no progress for this many "
                "seconds."),
    Option("dyn-max-mask-time", "SECONDS", SecondsAtLeast(0), 0.025,
           scope="server", commands=_SERVE | _WORKER,
           help="End a request whose own EBNF or Lark grammar takes more than this many seconds "
                "per token, on an engine where that delays other requests. 0 turns this off."),
    Option("dyn-drain-timeout", "SECONDS", SecondsAtLeast(0), 30,
           scope="server", commands=_SERVE | _FRONTEND | _WORKER,
           help="Give running requests this many seconds to finish when the server or a worker "
                "stops."),
    Option("dyn-wait-timeout", "SECONDS", SecondsAtLeast(0), 600,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Fail a request with HTTP 503 when it has waited this many seconds for a worker to "
                "restart."),
    Option("dyn-max-tries", "N", IntRange(1), 3,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Retry a request when its worker dies, and from this attempt on, test whether the "
                "request is the cause. Below 3, fail a request after this many deaths instead."),
    Option("dyn-max-restarts", "N", IntRange(0), 5,
           scope="server", commands=(_SERVE | _FRONTEND | _WORKER) - {"verify"},
           help="Restart a crashed worker or frontend at most this many times in a row, and then "
                "park it. 0 turns restarts off."),
    Option("dyn-parked-retry", "SECONDS", SecondsAtLeast(0), 30,
           scope="server", commands=(_SERVE | _FRONTEND | _WORKER) - {"verify"},
           help="Try to start a parked worker or frontend again after this many seconds. 0 leaves "
                "it parked."),
    Option("dyn-crash-window", "SECONDS", SecondsAtLeast(0), 60,
           scope="server", commands=_SERVE | _FRONTEND | _WORKER,
           help="Reset a process's restart count after it has run for this many seconds."),
)

_LIMITS = (
    Option("dyn-max-queue", "N", IntRange(1), 8192,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of sequences that wait for their first token, per frontend. "
                "Further requests get HTTP 429, unless their API key has less than its share."),
    Option("dyn-max-connections", "N", IntRange(1), 2**15,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of connections with an open request per frontend, if the limit "
                "on open files allows as many. Further requests get HTTP 429."),
    Option("dyn-max-request-memory", "SIZE", values.parse_buffer_size, 512 * 2**20,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The most memory per frontend for the bodies and logprobs of open requests, with a "
                "unit such as MiB. Beyond it, large requests get HTTP 429. The output that clients "
                "have not read yet may take as much again."),
    Option("dyn-max-body-size", "SIZE", values.parse_buffer_size, 32 * 2**20,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum size of a request's body, with a unit such as MiB."),
    Option("dyn-max-header-size", "SIZE", values.parse_buffer_size, 64 * 2**10,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum size of a request's URL and headers, with a unit such as KiB."),
    Option("dyn-max-json-depth", "N", IntRange(4, 200), 128,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of nesting levels in a request's JSON body."),
    Option("dyn-max-json-values", "N", IntRange(1), 2**21,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of values in a request's JSON body, including token ids."),
    Option("dyn-max-messages", "N", IntRange(1), 20_000,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of chat messages in a request."),
    Option("dyn-max-tools", "N", IntRange(1), 2048,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of tools in a request."),
    Option("dyn-max-inputs", "N", IntRange(1), 2048,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of texts that one request may embed, classify or rerank."),
    Option("dyn-max-media-items", "N", IntRange(0), 256,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of images, recordings and videos in a request."),
    Option("dyn-max-media-size", "SIZE", values.parse_size, 128 * 2**20,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum size of all media in a chat together, with a unit such as MiB."),
    Option("dyn-max-image-pixels", "N", IntRange(1), 2**26,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of pixels in one image."),
    Option("dyn-max-audio-duration", "SECONDS", SecondsAtLeast(1), 3600,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum length of one recording, in seconds."),
    Option("dyn-media-timeout", "SECONDS", SecondsAtLeast(0.1), 15,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Give up on downloading a request's media after this many seconds."),
    Option("dyn-max-stops", "N", IntRange(1), 256,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of stop strings in a request."),
    Option("dyn-max-n", "N", IntRange(1), 1024,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of choices in a response: n times the number of prompts."),
    Option("dyn-header-timeout", "SECONDS", SecondsAtLeast(0.1), 60,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Give a client this many seconds to send a request's headers."),
    Option("dyn-body-timeout", "SECONDS", SecondsAtLeast(0.1), 300,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Give a client this many seconds to send a request's body, and disconnect a client "
                "that stops reading its response for as long."),
    Option("dyn-keep-alive-timeout", "SECONDS", SecondsAtLeast(0), 120,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Close a client's connection this many seconds after its last response. Keep this "
                "above the idle timeout of any proxy. If unset, dyn uses the "
                "VLLM_HTTP_TIMEOUT_KEEP_ALIVE or SGLANG_TIMEOUT_KEEP_ALIVE environment variable."),
    Option("dyn-max-stream-buffer", "SIZE", values.parse_buffer_size, 8 * 2**20,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum size of the output buffered for a client that reads a stream slowly, "
                "with a unit such as MiB. Beyond it, the request is aborted."),
)

_KV_OFFLOAD = (
    Option("dyn-kv-host-size", "SIZE", values.parse_size,
           scope="server", commands=_SERVE | _WORKER, common=True,
           help="Offload KV cache blocks to this much host memory, such as 32GiB, divided among "
                "all workers. If only a disk size is set, this is 4GiB."),
    Option("dyn-kv-disk-size", "SIZE", values.parse_size,
           scope="server", commands=_SERVE | _WORKER, common=True,
           help="Offload KV cache blocks to this much disk space, such as 500GiB, where they "
                "survive restarts. Needs --dyn-kv-disk-dir."),
    Option("dyn-kv-disk-dir", "DIR", values.parse_path,
           scope="server", commands=_SERVE | _WORKER, common=True,
           help="The directory for offloaded KV cache blocks, on a local disk."),
    Option("dyn-kv-host-blocks", "N", IntRange(1),
           scope="server", commands=_SERVE | _WORKER,
           help="The number of KV cache blocks in host memory, per data-parallel rank. Overrides "
                "--dyn-kv-host-size."),
    Option("dyn-kv-disk-blocks", "N", IntRange(1),
           scope="server", commands=_SERVE | _WORKER,
           help="The total number of KV cache blocks on disk. Overrides --dyn-kv-disk-size."),
    _switch("dyn-kv-sharing", default=True,
           scope="server", commands=_SERVE | _WORKER,
           help="Let workers pull KV cache blocks from each other's host memory, when that is "
                "quicker than computing them. SGLang's workers never do."),
    Option("dyn-kv-port", "PORT", IntRange(0, 65535), 0,
           scope="server", commands=_SERVE | _WORKER, multi_node_only=True,
           help="The lowest port on which workers serve KV cache blocks to other workers; each "
                "data-parallel rank takes the next free one. 0 picks any free port."),
)

_HTTP = (
    Option("host", "HOST", default="127.0.0.1",
           scope="server", commands=(_SERVE | _FRONTEND) - {"verify"}, common=True,
           help="The address on which the server listens for HTTP."),
    Option("port", "PORT", IntRange(0, 65535), 8000,
           scope="server", commands=(_SERVE | _FRONTEND) - {"verify"}, common=True,
           help="The port on which the server listens for HTTP. 0 picks a free port."),
    Option("uds", "PATH", values.parse_path,
           scope="server", commands=(_SERVE | _FRONTEND) - {"verify"},
           help="Listen on this Unix domain socket instead of a port. This does not work with TLS "
                "or `dyn run`."),
    Option("api-key", "KEY...", default=(), arity="many", secret=True,
           scope="server", commands=_SERVE | _FRONTEND, common=True,
           help="Require clients to send one of these API keys. If unset, dyn uses the "
                "VLLM_API_KEY environment variable."),
    Option("dyn-api-key-file", "FILE", values.parse_path,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Accept the API keys in this file, one per line, as well as those of --api-key."),
    Option("ssl-certfile", "FILE", values.parse_path,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Serve HTTPS with this TLS certificate."),
    Option("ssl-keyfile", "FILE", values.parse_path,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The private key for --ssl-certfile."),
    Option("ssl-keyfile-password", "TEXT", str, secret=True,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The password of an encrypted --ssl-keyfile."),
    Option("ssl-ca-certs", "FILE", values.parse_path,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The CA certificates against which client certificates are verified."),
    Option("ssl-cert-reqs", "N", IntRange(0, 2), 0,
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="Whether TLS client certificates are not requested (0), optional (1) or required "
                "(2)."),
    Option("ssl-ciphers", "LIST",
           scope="server", commands=_SERVE | _FRONTEND,
           help="The cipher suites for TLS 1.2, in OpenSSL's format."),
    _switch("enable-ssl-refresh",
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="Reload the TLS certificate and key when their files change."),
    Option("root-path", "PATH", default="", aliases=("fastapi-root-path",),
           scope="server", commands=_SERVE | _FRONTEND,
           help="The path prefix under which a reverse proxy serves dyn. Every route works with "
                "and without the prefix."),
    Option("allowed-origins", "ORIGIN...", default=(), arity="many",
           scope="server", commands=_SERVE | _FRONTEND,
           help="The origins from which browsers may call the server (CORS). If unset, none may."),
    Option("allowed-methods", "METHOD...", default=("*",), arity="many",
           scope="server", commands=_SERVE | _FRONTEND,
           help="The HTTP methods that cross-origin requests may use (CORS)."),
    Option("allowed-headers", "HEADER...", default=("*",), arity="many",
           scope="server", commands=_SERVE | _FRONTEND,
           help="The HTTP headers that cross-origin requests may send (CORS)."),
    _switch("allow-credentials",
           scope="server", commands=_SERVE | _FRONTEND,
           help="Allow cross-origin requests to send cookies (CORS). Needs --allowed-origins."),
    Option("dyn-admin-key", "KEY", secret=True,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Serve the routes that load LoRA adapters, update weights and reset the prefix "
                "cache, to clients that send this key. They can read any path on the server."),
    _switch("dyn-strict-fields",
           scope="server", commands=_SERVE | _FRONTEND,
           help="Reject requests that have unknown fields, instead of ignoring those fields."),
    _switch("dyn-tgi-compat",
           scope="server", commands=_SERVE | _FRONTEND,
           help="Respond to /invocations in the format of Text Generation Inference (TGI)."),
    Option("dyn-lmi-formatter", "NAME", OneOf("json", "jsonlines", "sse"), "json",
           scope="server", commands=_SERVE | _FRONTEND,
           help="The output format of /invocations: json, jsonlines or sse. With the last two, "
                "responses stream unless the request says otherwise."),
)

_API = (
    Option("response-role", "ROLE", default="assistant",
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="The role of the generated message in a chat completion."),
    _switch("return-tokens-as-token-ids",
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="Show tokens in logprobs as token_id:N, unless the request says otherwise."),
    _switch("enable-force-include-usage",
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="Include token usage in every chunk of a streamed completion."),
    _switch("stream-response-default-include-usage",
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="End every streamed completion with a chunk that holds the token usage."),
    Option("sse-keep-alive-interval", "SECONDS", SecondsAtLeast(0), 15,
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="Send an SSE comment or a ping when a stream has been silent for this many "
                "seconds, so that proxies keep it open. 0 sends none."),
    Option("fingerprint-mode", "MODE", OneOf("none", "full", "hash", "custom"), "none",
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="The system_fingerprint of responses: none, hash (of the model and the engines' "
                "versions), full (which also names the engines), or custom."),
    Option("fingerprint-value", "TEXT",
           scope="server", commands=_SERVE | _FRONTEND,
           help="The system_fingerprint of responses under --fingerprint-mode custom."),
    Option("reasoning-effort-map", "JSON", values.parse_string_map,
           scope="server", commands=_SERVE | _FRONTEND,
           help='Replace the reasoning_effort values that clients send, as in {"medium": "low"}.'),
    Option("tool-strict-level", "LEVEL", OneOf("auto", "function", "parameter"), "auto",
           scope="server", commands=_SERVE | _FRONTEND,
           help="What structured output enforces in every tool call: the tool's name (function), "
                "its arguments too (parameter), or only what the request asks for (auto)."),
    _switch("trust-request-chat-template",
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="Allow a request to supply its own chat_template."),
    _switch("enable-tokenizer-info-endpoint",
           scope="server", commands=_SERVE | _FRONTEND, default_allowed_anywhere=True,
           help="Serve the tokenizer's configuration at GET /tokenizer_info."),
    Option("max-tokenize-tokens", "N", IntRange(-(2**31)),
           scope="server", commands=_SERVE | _FRONTEND,
           help="The maximum number of tokens for /tokenize and /detokenize. 0 means no limit. If "
                "unset, the limit is twice the context length, and at least 65,536."),
    Option("dyn-response-store-size", "SIZE", values.parse_size, 256 * 2**20,
           scope="server", commands=_SERVE | _FRONTEND,
           help="The memory for the stored responses of /v1/responses. When it is full, the oldest "
                "are evicted. 0 turns storing off."),
    Option("dyn-response-store-ttl", "SECONDS", SecondsAtLeast(1), 86400,
           scope="server", commands=_SERVE | _FRONTEND,
           help="Remove a stored response of /v1/responses after this many seconds."),
)

_MULTI_NODE = (
    Option("nnodes", "N", IntRange(1, 1024), 1,
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="The number of hosts over which one engine spreads its tensor- and "
                "pipeline-parallel ranks."),
    Option("node-rank", "N", IntRange(0, 1023), 0,
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="This host's number among --nnodes. Host 0 is the leader, which serves requests, "
                "and the others follow it."),
    Option("master-addr", "HOST", values.parse_host,
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="The address of the leader among --nnodes. With etcd or Ray, it is not needed."),
    Option("master-port", "PORT", IntRange(1, 65535),
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="The port on which the leader among --nnodes waits for its followers. If unset, it "
                "is 29501 with --master-addr, and otherwise any free port."),
    Option("dist-init-addr", "HOST:PORT", values.parse_host_and_port, aliases=("nccl-init-addr",),
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="The leader's address and port, in SGLang's spelling of --master-addr and "
                "--master-port."),
    _switch("headless",
           scope="pool", commands=_SERVE | _WORKER | _CHECK,
           help="Confirm that this host is a follower, as vLLM's launch lines do. --node-rank "
                "alone decides that."),
    Option("dyn-ray", "ADDRESS", values.parse_ray_address,
           scope="server", commands=_SERVE, common=True,
           help="Run the workers on the Ray cluster at this address: HOST:PORT, or auto."),
    Option("dyn-placement-timeout", "SECONDS", SecondsAtLeast(1), 20,
           scope="server", commands=_SERVE, multi_node_only=True,
           help="Fail a worker that has waited this many seconds for free resources on the Ray "
                "cluster."),
    Option("dyn-discovery", "URL", values.parse_discovery_url,
           scope="server", commands=_FRONTEND | _WORKER, common=True,
           help="The etcd cluster in which workers register and frontends find them: "
                "etcd://[USER@]HOST:PORT/NAME, or etcds:// for TLS."),
    Option("dyn-link-secret", "TEXT", secret=True,
           scope="server", commands=_SERVE | _FRONTEND | _WORKER, multi_node_only=True,
           help="The shared secret, of 16 characters or more, that authenticates links (the "
                "connections between frontends and workers)."),
    Option("dyn-link-secret-file", "FILE", values.parse_path,
           scope="server", commands=_SERVE | _FRONTEND | _WORKER, multi_node_only=True, common=True,
           help="Read the shared secret that authenticates frontends and workers from this file."),
    Option("dyn-link-host", "HOST", default="127.0.0.1",
           scope="server", commands=_WORKER, common=True, multi_node_only=True,
           help="The address on which workers listen for frontends."),
    Option("dyn-link-port", "PORT", IntRange(0, 65535), 0,
           scope="server", commands=_SERVE | _WORKER, multi_node_only=True,
           help="The lowest port on which workers listen for frontends; each worker takes the next "
                "free one. 0 picks any free port."),
    Option("dyn-link-advertise", "HOST", values.parse_host,
           scope="server", commands=_WORKER, multi_node_only=True,
           help="The address at which frontends reach the workers, if it differs from "
                "--dyn-link-host."),
    Option("dyn-link-certfile", "FILE", values.parse_path,
           scope="server", commands=_SERVE | _WORKER, multi_node_only=True,
           help="The TLS certificate that workers present to frontends."),
    Option("dyn-link-keyfile", "FILE", values.parse_path,
           scope="server", commands=_SERVE | _WORKER, multi_node_only=True,
           help="The private key for --dyn-link-certfile."),
    Option("dyn-link-cafile", "FILE", values.parse_path,
           scope="server", commands=_SERVE | _FRONTEND | _WORKER, multi_node_only=True,
           help="The CA certificate against which frontends, and workers that pull KV cache "
                "blocks, verify workers' TLS certificates."),
    Option("dyn-etcd-password", "TEXT", str, secret=True,
           scope="server", commands=_FRONTEND | _WORKER,
           help="The password of the etcd user that --dyn-discovery names."),
    Option("dyn-etcd-cafile", "FILE", values.parse_path,
           scope="server", commands=_FRONTEND | _WORKER,
           help="The CA certificate against which etcd's TLS certificate is verified."),
    Option("dyn-etcd-certfile", "FILE", values.parse_path,
           scope="server", commands=_FRONTEND | _WORKER,
           help="The TLS client certificate that dyn presents to etcd."),
    Option("dyn-etcd-keyfile", "FILE", values.parse_path,
           scope="server", commands=_FRONTEND | _WORKER,
           help="The private key for --dyn-etcd-certfile."),
)

_GENERAL = (
    Option("config", "FILE",
           scope="server", commands=_SERVE | _FRONTEND | _WORKER | _CHECK, common=True,
           help="Read settings from a YAML file whose keys are long flag names, or from an LMI "
                "serving.properties file."),
    _switch("dry-run", command_line_only=True,
           scope="server", commands=(_SERVE | _FRONTEND | _WORKER) - {"verify"}, common=True,
           help="Print every setting with its origin, and the engine's arguments. Start nothing."),
    _switch("json", command_line_only=True,
           scope="server", commands=_SERVE | _FRONTEND | _WORKER | _CHECK, common=True,
           help="Print the result as JSON. When starting a server, this needs --dry-run or "
                "--dyn-detach."),
)
# fmt: on

GENERAL_GROUP = "General"
HELP_GROUPS: dict[str, tuple[Option, ...]] = {
    "Model and engine": _MODEL,
    "Chat template and sampling defaults": _PROMPTS,
    "Preprocessing, parsing and structured output": _PROCESSING,
    "Workers, frontends and routing": _PROCESSES,
    "Fault tolerance": _FAULT_TOLERANCE,
    "Request limits": _LIMITS,
    "KV cache offloading": _KV_OFFLOAD,
    "HTTP server": _HTTP,
    "API behavior": _API,
    "Multi-node serving": _MULTI_NODE,
    GENERAL_GROUP: _GENERAL,
}
