"""A GGUF model in llama.cpp, and the context that runs it and holds its KV cache."""

import ctypes
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dyn_cli.backends.batching.scheduler import cdiv
from dyn_cli.backends.llamacpp.library import TokenBatch, load_library, take_error
from dyn_cli.core.errors import ConfigError, EngineError

_GGML_TYPES = {"f32": 0, "f16": 1, "q8_0": 8}
_FLASH_ATTENTION_TYPES = {"auto": -1, "off": 0, "on": 1}
_CELL_ALIGNMENT = 256  # llama.cpp pads its KV cache to a multiple of this


class LlamaModel:
    """The weights and the vocabulary of a GGUF file."""

    def __init__(self, path: str, *, vocab_only: bool = False) -> None:
        library = self._library = load_library()
        params = library.llama_model_default_params()
        params.n_gpu_layers, params.vocab_only = 0, vocab_only
        self.handle = library.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            raise ConfigError(
                f"llama.cpp cannot load {path}: {take_error()}. If the file is damaged, download "
                "it again. If its architecture is newer than this llama.cpp, serve the model's "
                "safetensors repository instead."
            )
        self._vocab = library.llama_model_get_vocab(self.handle)
        self.vocab_size: int = library.llama_vocab_n_tokens(self._vocab)
        self.context_length: int = library.llama_model_n_ctx_train(self.handle)
        self.sliding_window: int = library.llama_model_n_swa(self.handle)
        """The tokens that the model's sliding-window layers see, or 0 if it has no such layers."""
        self.has_recurrent_layers: bool = library.llama_model_is_recurrent(
            self.handle
        ) or library.llama_model_is_hybrid(self.handle)
        self.is_decoder_only = not (
            library.llama_model_has_encoder(self.handle)
            or library.llama_model_is_diffusion(self.handle)
        )

    def tokenize(self, text: str) -> list[int]:
        """Return llama.cpp's own token ids for a text, with the special tokens that it adds."""
        data = text.encode()
        token_ids = (ctypes.c_int32 * (3 * len(data) + 8))()  # a space may become three byte tokens
        count = self._library.llama_tokenize(
            self._vocab, data, len(data), token_ids, len(token_ids), True, True
        )
        return token_ids[:count]

    def close(self) -> None:
        self._library.llama_model_free(self.handle)


@dataclass(frozen=True, slots=True, kw_only=True)
class ContextConfig:
    """The size of a `LlamaContext`, and how it computes."""

    num_cells: int
    """The number of tokens that the KV cache holds, for all sequences together."""
    num_sequence_ids: int
    max_batch_tokens: int
    threads: int
    kv_cache_dtype: str
    flash_attention: str


class TokenRun(NamedTuple):
    """Consecutive tokens of one sequence in a batch."""

    sequence_id: int
    start: int
    token_ids: Sequence[int]
    logits_positions: Iterable[int]


class LlamaContext:
    """Runs batches over one KV cache, in which each cell belongs to one or more sequence ids."""

    def __init__(self, model: LlamaModel, config: ContextConfig) -> None:
        library = self._library = load_library()
        params = library.llama_context_default_params()
        params.n_ctx = cdiv(config.num_cells, _CELL_ALIGNMENT) * _CELL_ALIGNMENT
        params.n_seq_max = config.num_sequence_ids
        params.n_batch = params.n_ubatch = max(config.max_batch_tokens, config.num_sequence_ids)
        params.n_threads = params.n_threads_batch = config.threads
        params.type_k = params.type_v = _GGML_TYPES[config.kv_cache_dtype]
        params.flash_attn_type = _FLASH_ATTENTION_TYPES[config.flash_attention]
        if (config.kv_cache_dtype, config.flash_attention) == ("f32", "auto"):
            # The fused kernel would convert the whole cache to 16 bits in every step.
            params.flash_attn_type = _FLASH_ATTENTION_TYPES["off"]
        # Sequences can share cells only in a unified cache, and a prefix can be reused only if
        # sliding-window layers keep all of it.
        params.kv_unified = params.swa_full = True
        self._handle = library.llama_init_from_model(model.handle, params)
        if not self._handle:
            raise ConfigError(
                f"llama.cpp cannot set up a KV cache of {params.n_ctx} tokens: {take_error()}. "
                "Lower --num-blocks or --max-model-len, or remove --kv-cache-dtype."
            )
        self._memory = library.llama_get_memory(self._handle)
        self._vocab_size = model.vocab_size

        size = params.n_batch
        self._token_ids, self._positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self._wants_logits = np.zeros(size, np.int8)
        # llama.cpp takes a pointer to a list of sequence ids for each token. Each of these lists
        # has one entry, which is somewhere in `_all_ids`.
        self._all_ids = np.arange(config.num_sequence_ids, dtype=np.int32)
        self._all_ids_address = self._all_ids.ctypes.data
        self._id_lists, self._id_counts = np.zeros(size, np.uintp), np.ones(size, np.int32)
        self._batch = TokenBatch(
            token=self._token_ids.ctypes.data,
            pos=self._positions.ctypes.data,
            n_seq_id=self._id_counts.ctypes.data,
            seq_id=self._id_lists.ctypes.data,
            logits=self._wants_logits.ctypes.data,
        )

    def decode(self, runs: Iterable[TokenRun]) -> NDArray[np.float32]:
        """Compute one batch, and return a row for each of its `logits_positions`, in order.

        The rows are llama.cpp's own memory, which the next call overwrites.
        """
        self._wants_logits.fill(0)
        size = num_rows = 0
        for sequence_id, start, token_ids, logits_positions in runs:
            span = slice(size, size + len(token_ids))
            self._token_ids[span] = token_ids
            self._positions[span] = range(start, start + len(token_ids))
            self._id_lists[span] = self._all_ids_address + sequence_id * self._all_ids.itemsize
            for position in logits_positions:
                self._wants_logits[size + position - start] = 1
                num_rows += 1
            size = span.stop
        self._batch.n_tokens = size
        status = self._library.llama_decode(self._handle, self._batch)
        if status:
            raise EngineError(f"llama_decode failed with status {status}: {take_error()}.")
        if not num_rows:
            return np.empty((0, self._vocab_size), np.float32)
        address = self._library.llama_get_logits(self._handle)
        logits = (ctypes.c_float * (num_rows * self._vocab_size)).from_address(address)
        return np.ndarray((num_rows, self._vocab_size), np.float32, memoryview(logits))

    def share_cells(self, source_id: int, target_id: int, start: int, end: int) -> None:
        """Add the cells of one sequence's positions `start:end` to another, without copying."""
        self._library.llama_memory_seq_cp(self._memory, source_id, target_id, start, end)

    def clear_sequence(self, sequence_id: int, start: int = 0) -> None:
        """Remove a sequence's positions from `start` on, and free the cells that no other has."""
        self._library.llama_memory_seq_rm(self._memory, sequence_id, start, -1)

    def measure_sequence(self, sequence_id: int) -> int:
        """Return the number of bytes that `export_sequence` would return."""
        size: int = self._library.llama_state_seq_get_size(self._handle, sequence_id)
        return size

    def export_sequence(self, sequence_id: int) -> NDArray[np.uint8]:
        """Return a copy of a sequence's cells, with their positions."""
        data = np.empty(self.measure_sequence(sequence_id), np.uint8)
        write = self._library.llama_state_seq_get_data
        if not write(self._handle, data.ctypes.data, len(data), sequence_id):
            raise EngineError(f"llama.cpp cannot copy a block out of its KV cache: {take_error()}.")
        return data

    def import_sequence(self, sequence_id: int, data: NDArray[np.uint8]) -> None:
        """Replace a sequence's cells with new ones that hold the result of `export_sequence`."""
        read = self._library.llama_state_seq_set_data
        if not read(self._handle, data.ctypes.data, len(data), sequence_id):
            raise EngineError(f"llama.cpp cannot copy a block into its KV cache: {take_error()}.")

    def close(self) -> None:
        self._library.llama_free(self._handle)
