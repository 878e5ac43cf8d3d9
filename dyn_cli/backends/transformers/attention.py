"""Attention over paged KV, in the form that transformers' `AttentionInterface` takes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dyn_cli.backends.transformers.batch import Batch


class UnsupportedAttention(Exception):
    pass


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    dyn_batch: Batch | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and returns [1, tokens, heads, width]."""
    if dyn_batch is None or attention_mask is not None:
        raise UnsupportedAttention("its layers build their own attention masks")
    layer, store = module.layer_idx, dyn_batch.store
    store.write(layer, dyn_batch.new_slots, key[0].transpose(0, 1), value[0].transpose(0, 1))

    queries = query[0].transpose(0, 1)
    (tokens, heads, width), kv_heads = queries.shape, key.shape[1]
    repeats = heads // kv_heads
    scale = width**-0.5 if scaling is None else scaling
    output = queries.new_empty((tokens, heads, value.shape[-1]))
    for group in dyn_batch.groups:
        sequences, length = group.rows.shape
        keys, values = store.read(layer, group.slots)
        # Heads that share KV become extra queries, which saves copying the KV for each of them.
        folded = queries[group.rows].transpose(1, 2).reshape(sequences, kv_heads, -1, width)
        mask = group.mask(sliding_window, repeats)
        if softcap is None and s_aux is None:
            result = scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
        else:
            sinks = None if s_aux is None else s_aux.repeat_interleave(length).view(kv_heads, -1, 1)
            result = _weights(folded @ keys.mT * scale, mask, softcap, sinks) @ values
        output[group.rows] = result.reshape(sequences, heads, length, -1).transpose(1, 2)
    return output[None], None


def _weights(scores: Tensor, mask: Tensor, softcap: float | None, sinks: Tensor | None) -> Tensor:
    """The softmax with the two variations that torch's fused kernel lacks."""
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], dim=-1)
    return scores.softmax(-1, dtype=torch.float32)[..., : mask.shape[-1]].to(scores.dtype)
