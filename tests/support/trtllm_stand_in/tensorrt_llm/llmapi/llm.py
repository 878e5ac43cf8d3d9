import asyncio
import json
import os
from pathlib import Path

from tensorrt_llm._stand_in.executor import Executor
from tensorrt_llm._stand_in.model import Model
from tensorrt_llm.executor.utils import RequestError
from tensorrt_llm.llmapi.llm_args import TorchLlmArgs
from tensorrt_llm.llmapi.tokenizer import tokenizer_factory
from tensorrt_llm.sampling_params import SamplingParams
from tensorrt_llm.scheduling_params import SchedulingParams


class LLM:
    def __init__(self, model, **kwargs):
        if unknown := kwargs.keys() - TorchLlmArgs.model_fields.keys():
            raise ValueError(f"LLM got invalid argument: {min(unknown)}")
        self.args = args = TorchLlmArgs(model=model, **kwargs)
        ranks = args.tensor_parallel_size * args.pipeline_parallel_size * args.context_parallel_size
        gpus = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        if ranks > len(gpus):
            raise RuntimeError(f"{ranks} ranks need as many GPUs, and {len(gpus)} are visible")
        if args.tensor_parallel_size % (args.moe_expert_parallel_size or 1):
            raise ValueError("moe_expert_parallel_size must divide tensor_parallel_size")
        config = json.loads(Path(model, "config.json").read_text())
        self.tokenizer = (
            None if args.skip_tokenizer_init else tokenizer_factory(args.tokenizer or model)
        )
        self._vocab_size = config["vocab_size"]
        self._image_token_id = config.get("image_token_id")
        self._executor = Executor(
            args,
            Model(self._vocab_size, config["eos_token_id"]),
            args.max_seq_len or config["max_position_embeddings"],
        )

    def input_processor(self, inputs, sampling_params):
        """Give an image one token for every 4 pixels of its width."""
        images = list(inputs["multi_modal_data"]["image"])
        special, token_ids = sampling_params.add_special_tokens, []
        for token_id in self.tokenizer.encode(inputs["prompt"], add_special_tokens=special):
            count = images.pop(0).width // 4 if token_id == self._image_token_id else 1
            token_ids += [token_id] * count
        if images:
            raise ValueError("there are more images than placeholders")
        return token_ids, {}

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        *,
        streaming=False,
        scheduling_params=None,
        cache_salt=None,
        priority=0.5,
        disaggregated_params=None,
        trace_headers=None,
    ):
        params = sampling_params or SamplingParams()
        if not isinstance(params, SamplingParams):
            raise TypeError("sampling_params must be SamplingParams")
        if not isinstance(scheduling_params, SchedulingParams | None):
            raise TypeError("scheduling_params must be SchedulingParams")
        if isinstance(inputs, dict):
            text = {"prompt": self.tokenizer.decode(inputs["prompt_token_ids"])}
            inputs, _ = self.input_processor(inputs | text, params)
        if not (isinstance(inputs, list) and inputs and all(type(n) is int for n in inputs)):
            raise TypeError("inputs must be a list of token ids")
        if not isinstance(cache_salt, str | None):
            raise TypeError("cache_salt must be a string")
        if not 0 <= priority <= 1:
            raise ValueError(f"priority must be from 0 to 1, got {priority}")
        if params.end_id is None:
            if self.tokenizer is None:
                raise ValueError("without a tokenizer, end_id must be set")
            params.end_id = self.tokenizer.eos_token_id
        limit = self.args.max_num_tokens
        if not self.args.enable_chunked_prefill and limit and len(inputs) > limit:
            raise RequestError(f"the prompt's {len(inputs)} tokens exceed max_num_tokens ({limit})")
        if disaggregated_params:
            if not (self.args.cache_transceiver_config or {}).get("backend"):
                raise ValueError("a disaggregated request needs cache_transceiver_config.backend")
            is_context = disaggregated_params.request_type == "context_only"
            if is_context and (streaming or params.max_tokens != 1):
                raise ValueError("a context_only request makes one token, and is not streamed")
        return self._executor.submit(
            inputs, params, streaming, scheduling_params, cache_salt, priority, disaggregated_params
        )

    def get_kv_cache_capacity(self):
        size, blocks = self.args.kv_cache_config.tokens_per_block, self._executor.gpu_blocks
        return {"maxNumBlocks": blocks, "tokensPerBlock": size, "maxNumTokens": blocks * size}

    def get_kv_cache_events(self, timeout=2):
        return self._drain(self._executor.events)

    def get_stats(self, timeout=2):
        return self._drain(self._executor.stats)

    def shutdown(self):
        self._executor.shutdown()

    def _check_health(self):
        return self._executor.is_alive()

    def _drain(self, queue):
        assert self._executor.has_served, "there are no results before the first request"
        # Stricter than the real engine, which would silently block the event loop.
        assert asyncio._get_running_loop() is None, "this call blocks, and an event loop made it"
        return [json.loads(queue.popleft()) for _ in range(len(queue))]
