"""The transformers backend's command-line flags. Importing this module does not import torch."""

import argparse
from collections.abc import Sequence

import msgspec

from dyn_cli.backends.batching.arguments import add_scheduler_flags, add_task_flags, read_asked_task
from dyn_cli.backends.common.arguments import EngineArgumentParser
from dyn_cli.core.backend import Probe

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}  # as in vLLM


def build_parser() -> EngineArgumentParser:
    """Build the parser of the flags that a user may pass to this backend."""
    parser = EngineArgumentParser("transformers")
    add_scheduler_flags(
        parser,
        max_num_seqs=64,
        max_num_batched_tokens=512,
        default_cache_size="what fits in 70%% of the GPU memory that the weights leave free, or on "
        "a CPU in an eighth of the host's memory, up to 4 GiB",
    )
    add_task_flags(parser)
    parser.add_argument(
        "--mm-processor-kwargs",
        type=_parse_processor_kwargs,
        default={},
        metavar="JSON",
        help='Options for the processor of images, such as `{"do_image_splitting": false}`',
    )
    parser.add_argument(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="Device that runs the model; `auto` uses a GPU if torch finds one",
    )
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPE_ALIASES.get(name, name),
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="Data type of the weights and the KV cache; `auto` is float32 on a CPU and the "
        "checkpoint's own type on a GPU",
    )
    return parser


def parse_launch_args(args: Sequence[str]) -> argparse.Namespace:
    """Parse the user's flags, together with those that dyn adds because of `Backend.takes`."""
    parser = build_parser()
    parser.add_argument("--model")
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser.read(args)


def probe(args: Sequence[str], visible_gpus: int) -> Probe:
    """Validate the flags and report whether a worker needs a GPU."""
    parsed = build_parser().read(args)
    uses_gpu = parsed.device == "cuda"
    if parsed.device == "auto" and visible_gpus:
        import torch

        uses_gpu = torch.cuda.is_available()  # a CPU build of torch cannot use the visible GPUs
    return Probe(
        gpus_per_worker=1 if uses_gpu else 0,
        gpu_memory_flag="--num-blocks",
        task=read_asked_task(parsed),
    )


def _parse_processor_kwargs(text: str) -> dict[str, object]:
    try:
        return msgspec.json.decode(text, type=dict[str, object])
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f"{error}. Write a JSON object") from error
