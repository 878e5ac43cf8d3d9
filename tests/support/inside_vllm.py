"""Functions that tests run in vLLM's interpreter, with `RealEngine.call`."""

import json
from types import SimpleNamespace

import mistral_common
import msgspec
from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.outputs import CompletionOutput
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics, SchedulerStats
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from dyn_cli.backends.vllm import BACKEND
from dyn_cli.backends.vllm.arguments import parse_engine_args
from dyn_cli.backends.vllm.engine import LoadStatLogger
from dyn_cli.backends.vllm.kv_offload import add_connector
from dyn_cli.backends.vllm.prefill_batching import should_batch_prefills
from dyn_cli.backends.vllm.sampling import convert_output
from dyn_cli.core.engine import RankLoad
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig, TierCapacity
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import ChatContext, Decoding, Request, Sampling, join_calls, join_deltas
from tests.support.inside_any_engine import parse_with_backend


def list_flags():
    """Return the spellings of each flag of `vllm serve`, and of each engine argument."""
    parsers = {
        "serve": make_arg_parser(FlexibleArgumentParser(add_help=False)),
        "engine": AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False)),
    }
    return {
        name: [action.option_strings for action in parser._actions if action.option_strings]
        for name, parser in parsers.items()
    }


def probe(args, visible_gpus):
    return msgspec.to_builtins(BACKEND.probe(args, visible_gpus))


def describe_cache_identity(model_dir, disk_dir, args):
    """Return the disk cache identity that `args` lead to, or the error that they cause."""
    offload = OffloadConfig(scratch_dir=disk_dir, host=TierCapacity(2**30), disk_dir=disk_dir)
    card = SimpleNamespace(name="model", model_dir=model_dir)
    parsed = parse_engine_args(args)
    try:
        add_connector(parsed, SimpleNamespace(offload=offload, card=card, announce=print))
    except ConfigError as error:
        return str(error)
    return parsed.kv_transfer_config.kv_connector_extra_config["identity"]


def parse_output(card, tools, token_ids):
    """Return the reasoning and the tool calls that vLLM's parsers find, or the start-up error."""
    try:
        postprocessor = BACKEND.postprocessor(msgspec.convert(card, ModelCard))
    except ConfigError as error:
        return str(error)
    request = Request(
        id="r",
        token_ids=[5],
        sampling=Sampling(max_tokens=99),
        decoding=Decoding(skip_special_tokens=False),
        chat=ChatContext(tools=tools),
    )
    delta = join_deltas([postprocessor.begin(request).push(token_ids, "length")])
    calls = [(call.name, json.loads(call.arguments)) for call in join_calls(delta.tool_calls)]
    return delta.reasoning, calls


def count_speculation(draft_length, accepted_by_step):
    """Fill in vLLM's own records, and return dyn's totals for the rank and for the request."""
    loads, metrics = [RankLoad()], RequestSpecDecodeMetrics.new(draft_length)
    for accepted in accepted_by_step:
        metrics.observe(draft_length, accepted, draft_length)
        step = SpecDecodingStats.new(draft_length)
        step.observe_draft_stats_per_req(draft_length, accepted, draft_length)
        LoadStatLogger(loads, None).record(SchedulerStats(spec_decoding_stats=step))
    output = CompletionOutput(0, "", [1], None, None, "stop", spec_decode_metrics=metrics)
    result = SimpleNamespace(outputs=[output], prompt_logprobs=None, num_cached_tokens=0)
    return msgspec.to_builtins([loads[0].speculation, convert_output(None, result).speculation])


def list_prefill_batching_modes(args):
    """Return the CUDA graph modes in which dyn batches prefills, given the engine's arguments."""
    return sorted(
        mode.name
        for mode in CUDAGraphMode
        if should_batch_prefills(
            SimpleNamespace(compilation_config=SimpleNamespace(cudagraph_mode=mode)), args
        )
    )


def find_mistral_tokenizers():
    """Return the directory of the tokenizer files that `mistral_common` ships."""
    return f"{mistral_common.__path__[0]}/data"


def list_request_fields():
    """Return the fields of each API's request class, with their defaults."""
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    kinds = {
        "chat": ChatCompletionRequest,
        "completions": CompletionRequest,
        "responses": ResponsesRequest,
        "messages": AnthropicMessagesRequest,
    }
    return {
        api: {
            name: None if field.is_required() or field.default_factory else field.default
            for name, field in kind.model_fields.items()
        }
        for api, kind in kinds.items()
    }


def parse_with_each_card(cards, text):
    return parse_with_backend(BACKEND, cards, text)
