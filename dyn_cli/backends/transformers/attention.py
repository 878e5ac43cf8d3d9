"""Attention over the paged KV cache, as a function for transformers' `AttentionInterface`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dyn_cli.backends.transformers.batch import InputBatch


class UnsupportedAttention(Exception):
    """A model calls attention in a way that `paged_attention` would compute wrongly."""


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    dyn_batch: InputBatch | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Write one layer's new keys and values to the cache, and attend to each sequence's context.

    The inputs have the shape [1, heads, tokens, head_dim], and the output [1, tokens, heads,
    head_dim]. transformers passes `dyn_batch` down from the model's `forward` call. `s_aux` is its
    name for the attention sinks, one logit per head.
    """
    if dyn_batch is None or attention_mask is not None:
        raise UnsupportedAttention("their layers build their own attention masks")
    layer, kv_cache = module.layer_idx, dyn_batch.kv_cache
    kv_cache.write(layer, dyn_batch.slot_mapping, key[0].transpose(0, 1), value[0].transpose(0, 1))

    queries = query[0].transpose(0, 1)
    num_tokens, num_heads, head_dim = queries.shape
    num_kv_heads = key.shape[1]
    scale = head_dim**-0.5 if scaling is None else scaling
    output = queries.new_empty((num_tokens, num_heads, value.shape[-1]))
    for group in dyn_batch.groups:
        num_seqs, query_len = group.rows.shape
        keys, values = kv_cache.read(layer, group.slots)
        # Heads that share a KV head are folded into extra queries, which avoids copying the keys
        # and values for each of them.
        folded = queries[group.rows].transpose(1, 2).reshape(num_seqs, num_kv_heads, -1, head_dim)
        mask = group.get_mask(sliding_window, heads_per_kv_head=num_heads // num_kv_heads)
        if softcap is None and s_aux is None:
            result = scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
        else:
            sinks = None
            if s_aux is not None:
                sinks = s_aux.repeat_interleave(query_len).view(num_kv_heads, -1, 1)
            result = _compute_weights(folded @ keys.mT * scale, mask, softcap, sinks) @ values
        output[group.rows] = result.reshape(num_seqs, num_heads, query_len, -1).transpose(1, 2)
    return output[None], None


def _compute_weights(
    scores: Tensor, mask: Tensor, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Compute attention weights with soft-capping or sinks, which torch's fused kernel lacks."""
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], dim=-1)
    return scores.softmax(-1, dtype=torch.float32)[..., : mask.shape[-1]].to(scores.dtype)
