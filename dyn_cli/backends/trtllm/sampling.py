"""From dyn's request to TensorRT-LLM's."""

import math
import secrets
from typing import Any

import numpy as np
from tensorrt_llm import SamplingParams
from tensorrt_llm.sampling_params import GuidedDecodingParams
from tensorrt_llm.scheduling_params import SchedulingParams

from dyn_cli.backends.common.grammars import add_end_tokens
from dyn_cli.backends.common.sampling import rename_sampling_fields
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Request, Sampling

_NAMES = {
    "logit_bias": "embedding_bias",
    "stop_token_ids": None,  # the worker's to watch for
    "priority": None,  # beside the parameters
}
_GREEDY_BELOW = 1e-5  # as in vLLM; dividing by less overflows the logits
_NO_TOKEN = -1


class Requests:
    """Builds the arguments of `LLM.generate_async` for one running engine."""

    def __init__(self, llm: Any, card: ModelCard, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._pins_rank = llm.args.enable_attention_dp
        self._reuses_blocks = llm.args.kv_cache_config.enable_block_reuse
        ends = (getattr(llm.tokenizer, "eos_token_id", None), *card.eos_token_ids, _NO_TOKEN)
        self._end_id = next(token_id for token_id in ends if token_id is not None)

    def arguments(self, request: Request) -> dict[str, Any]:
        """For `generate_async`."""
        arguments = {
            "inputs": request.token_ids,
            "sampling_params": self._sampling_params(request),
            "streaming": True,
            "cache_salt": request.cache_salt,
        }
        if request.sampling.prompt_logprobs is not None and self._reuses_blocks:
            # Reused tokens get no logits, and the rest are then scored against the wrong tokens.
            arguments["cache_salt"] = secrets.token_hex(16)
        if self._pins_rank:
            arguments["scheduling_params"] = SchedulingParams(
                attention_dp_rank=request.dp_rank, attention_dp_relax=False
            )
        if request.sampling.priority:
            arguments["priority"] = _urgency(request.sampling.priority)
        return arguments

    def _sampling_params(self, request: Request) -> Any:
        sampling = request.sampling
        fields = rename_sampling_fields(sampling, _NAMES) | {
            # The engine may keep back a token that it stops at. So it stops at none, and the worker
            # aborts it on seeing one. `end_id` still names the token that `min_tokens` holds off.
            "ignore_eos": True,
            "end_id": self._end_id,
            "detokenize": False,
            "temperature": sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0,
            "top_k": sampling.top_k if sampling.top_k < self._vocab_size else 0,
            "min_tokens": sampling.min_tokens or None,
            "seed": _seed(sampling),
            "embedding_bias": self._bias(sampling),
            # In some releases, 0 turns them off.
            "logprobs": None if sampling.logprobs is None else max(sampling.logprobs, 1),
            "prompt_logprobs": None
            if sampling.prompt_logprobs is None
            else max(sampling.prompt_logprobs, 1),
        }
        if sampling.presence_penalty or sampling.frequency_penalty:
            fields["prompt_ignore_length"] = len(request.token_ids)
        if grammar := request.grammar:
            kind = "structural_tag" if grammar.backend == "xgrammar" else "grammar"
            source = add_end_tokens(grammar, request.sampling.stop_token_ids)
            fields["guided_decoding"] = GuidedDecodingParams(**{kind: source})
            fields["ignore_eos"] = False  # its matcher takes no token after the end
        return SamplingParams(**fields)

    def _bias(self, sampling: Sampling) -> Any:
        if not sampling.logit_bias:
            return None
        bias = np.zeros(self._vocab_size, np.float32)  # a list would be slow to make a tensor of
        bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        return bias


def _seed(sampling: Sampling) -> int | None:
    """The engine's are unsigned, and without one it draws from a fixed seed."""
    if sampling.seed is not None:
        return sampling.seed % 2**63
    return secrets.randbits(63) if sampling.temperature else None


def _urgency(priority: int) -> float:
    """From 0 to 1, highest first. The logarithm keeps small priorities apart in 32 bits."""
    return 0.5 - math.copysign(math.log2(1 + abs(priority)), priority) / 64
