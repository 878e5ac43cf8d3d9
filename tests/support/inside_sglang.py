"""Functions that tests run in SGLang's interpreter, with `RealEngine.call`."""

import json
from types import SimpleNamespace

import msgspec

from dyn_cli.backends.sglang import BACKEND
from dyn_cli.backends.sglang.arguments import parse_engine_args
from dyn_cli.backends.sglang.kv_offload import add_hicache
from dyn_cli.backends.sglang.sampling import convert_output
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig, TierCapacity
from dyn_cli.core.request import Sampling
from tests.support.inside_any_engine import parse_with_backend


def list_flags():
    """Return the spellings of every flag, and the first spelling of those in the serving group."""
    from sglang.srt.arg_groups.fields.serving import Serving

    spellings = {}
    for action in BACKEND.parser()._actions:
        spellings.setdefault(action.dest, []).extend(flag[2:] for flag in action.option_strings)
    serving = [spellings[name][0] for name in Serving.__annotations__ if name in spellings]
    return {"serving": serving, "spellings": list(spellings.values())}


def probe(args, visible_gpus):
    return msgspec.to_builtins(BACKEND.probe(args, visible_gpus))


def describe_cache_identity(model_dir, disk_dir, args):
    """Return the disk cache identity that `args` lead to, or the error that they cause."""
    offload = OffloadConfig(scratch_dir=disk_dir, host=TierCapacity(2**30), disk_dir=disk_dir)
    card = SimpleNamespace(name="model", model_dir=model_dir)
    parsed = parse_engine_args(args)
    try:
        add_hicache(parsed, SimpleNamespace(offload=offload, card=card, announce=print))
    except ConfigError as error:
        return str(error)
    return json.loads(parsed.hicache_storage_backend_extra_config)["offload"]["identity"]


def count_speculation(drafts, draft_length, accepted):
    """Fill in SGLang's own record of one request, and return dyn's totals for it."""
    from sglang.srt.speculative.spec_decoding_metrics import populate_spec_info

    meta_info, completion_tokens = {}, drafts + accepted
    populate_spec_info(
        meta_info,
        num_draft_tokens=draft_length + 1,  # SGLang also counts the token that the draft follows
        completion_tokens=completion_tokens,
        verify_ct=drafts,
        num_correct_drafts=accepted,
        num_cap_tokens=None,
        num_block_accept_tokens=None,
        correct_drafts_histogram=None,
        cap_lens_histogram=None,
    )
    output = convert_output(Sampling(max_tokens=completion_tokens), [1], meta_info)
    return msgspec.to_builtins(output.speculation)


def list_request_fields():
    """Return the fields of each API's request class, with their defaults."""
    from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from sglang.srt.entrypoints.openai.protocol import (
        ChatCompletionRequest,
        CompletionRequest,
        ResponsesRequest,
    )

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


def describe_image(model_dir, text, image_file, max_tokens):
    """Return transformers' prompt and greedy tokens. Only this environment has torchvision."""
    import transformers
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(model_dir)
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_dir)
    inputs = processor(text=text, images=[Image.open(image_file)], return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0].tolist()
    return output[:-max_tokens], output[-max_tokens:]
