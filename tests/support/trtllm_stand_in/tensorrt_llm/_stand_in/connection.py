"""Drives a KV connector, over real tensors in which every loaded value is checked."""

import importlib
import pickle
import zlib
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from tensorrt_llm._stand_in import ranks
from tensorrt_llm._torch.pyexecutor.connectors.kv_cache_connector import (
    RequestData,
    SchedulerOutput,
)

_LAYERS = 5  # which two pipeline stages cannot share evenly
_RUBBISH = -1


@dataclass
class _Request:
    request_id: int
    cache_salt: str | None
    _tokens: list
    _blocks: list = field(default_factory=list)
    _tokens_told: int = 0
    _blocks_told: int = 0

    def get_tokens(self, beam):
        assert beam == 0
        return list(self._tokens)


class Connection:
    def __init__(self, args, num_blocks):
        config, cache = args.kv_connector_config, args.kv_cache_config
        policy = args.scheduler_config.capacity_scheduler_policy
        if not cache.enable_block_reuse or cache.host_cache_size or policy != "GUARANTEED_NO_EVICT":
            raise NotImplementedError("a connector cannot work with this cache")
        if args.enable_attention_dp or args.speculative_config:
            raise NotImplementedError("a connector cannot work with this parallelism or decoding")
        self._size = cache.tokens_per_block
        self._chunk = args.max_num_tokens if args.enable_chunked_prefill else None
        module = importlib.import_module(config.connector_module)
        self._scheduler = getattr(module, config.connector_scheduler_class)(args)
        self._workers, self._tensors = [], []
        stages = torch.arange(_LAYERS).tensor_split(args.pipeline_parallel_size)
        for rank, layers in enumerate(s for s in stages for _ in range(args.tensor_parallel_size)):
            ranks.current = rank
            self._workers.append(getattr(module, config.connector_worker_class)(args))
            self._tensors.append(torch.full((num_blocks, len(layers), 2, self._size), _RUBBISH))
            self._workers[-1].register_kv_caches(self._tensors[-1])
        self._scheduler.wait_for_initialization()
        self._free = list(range(num_blocks))
        self._requests = {}
        self._saving = {}

    def has_room(self, sequence):
        self._collect([])
        return len(sequence.prompt) // self._size + 2 <= len(self._free)

    def prefill(self, sequence, reused):
        """Return how many tokens were not computed. `reused` may end inside a block."""
        request = _Request(sequence.result.request_id, sequence.salt, list(sequence.prompt))
        self._requests[sequence] = request
        matched, is_async = self._scheduler.get_num_new_matched_tokens(request, reused)
        assert type(matched) is int
        assert is_async is False
        assert 0 <= matched < len(request._tokens) - reused
        self._allocate(request)
        self._write(request, 0, reused)
        self._scheduler.update_state_after_alloc(request, list(request._blocks))
        position, start = reused, reused + matched  # at first, the position leaves the match out
        while start < len(request._tokens):
            end = min(len(request._tokens), start + (self._chunk or len(request._tokens)))
            self._step(request, position, start, end)
            position = start = end
        return reused + matched

    def decode(self, sequence):
        request = self._requests[sequence]
        request._tokens.append(sequence.output_ids[-1])
        self._allocate(request)
        last = len(request._tokens) - 1
        self._step(request, last, last, last + 1)

    def finish(self, sequence):
        if (request := self._requests.pop(sequence, None)) is None:
            return
        if self._scheduler.request_finished(request, list(request._blocks)):
            self._saving[request.request_id] = request, set(range(len(self._workers)))
            self._collect([request.request_id])
        else:
            self._release(request)

    def _step(self, request, position, start, end):
        new_tokens = request._tokens[request._tokens_told :]
        new_blocks = request._blocks[request._blocks_told :]
        data = RequestData(request.request_id, new_tokens, new_blocks, position, end - start)
        output = SchedulerOutput([], [data]) if request._tokens_told else SchedulerOutput([data])
        request._tokens_told, request._blocks_told = len(request._tokens), len(request._blocks)
        metadata = pickle.dumps(self._scheduler.build_connector_meta(output))
        for worker in self._workers:
            worker.bind_connector_meta(pickle.loads(metadata))
            worker.start_load_kv(None)
            worker.wait_for_layer_load(0, None)
        blocks, offsets, values = self._places(request, 0, start)
        for rank, tensor in enumerate(self._tensors):
            assert (tensor[blocks, :, :, offsets] == values + rank).all(), "the KV is wrong"
        self._write(request, start, end)
        for worker in self._workers:
            worker.save_kv_layer(0, None)
            worker.wait_for_save(None)
        self._collect([])

    def _collect(self, finished):
        for rank, worker in enumerate(self._workers):
            saved, loaded = worker.get_finished(list(finished), [])
            assert not loaded
            for request_id in saved:
                _, waiting = self._saving[request_id]
                waiting.remove(rank)
                if not waiting:
                    self._release(self._saving.pop(request_id)[0])

    def _allocate(self, request):
        while len(request._blocks) * self._size < len(request._tokens):
            request._blocks.append(self._free.pop())

    def _release(self, request):
        """Overwrite the blocks at once, as the engine may when it copies a partial match."""
        for tensor in self._tensors:
            tensor[request._blocks] = _RUBBISH
        self._free += request._blocks

    def _write(self, request, start, end):
        blocks, offsets, values = self._places(request, start, end)
        for rank, tensor in enumerate(self._tensors):
            tensor[blocks, :, :, offsets] = values + rank

    def _places(self, request, start, end):
        """A token's KV depends on the salt and on every token up to it."""
        seed = zlib.crc32(repr(request.cache_salt).encode())
        sums = accumulate(request._tokens, lambda s, t: zlib.crc32(t.to_bytes(4), s), initial=seed)
        positions = torch.arange(start, end)
        values = torch.tensor(list(sums)[1:])[positions, None, None]
        return (
            torch.tensor(request._blocks)[positions // self._size],
            positions % self._size,
            values,
        )
