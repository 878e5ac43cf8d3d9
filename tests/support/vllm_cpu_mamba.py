"""Replaces the Triton kernel that saves vLLM's Mamba checkpoints, so that they work on a CPU.

vLLM's worker imports this module when it is given `--worker-extension-cls`.
"""

from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter


class Extension:
    """An empty class, because the flag must name one."""


def export(self, checkpoint, *, raw_qkv, conv_state, cu_seqlens, **recurrent):
    slots, offsets = checkpoint.state_indices.tolist(), checkpoint.checkpoint_offsets.tolist()
    for n, (slot, offset) in enumerate(zip(slots, offsets, strict=True)):
        if offset:
            end = int(cu_seqlens[n]) + offset
            conv_state[slot, :, : self.state_len] = raw_qkv[end - self.state_len : end].T
            state = recurrent["recurrent_checkpoint"][recurrent["recurrent_rows"][n]]
            recurrent["recurrent_state"][slot] = state


MambaPrefillCheckpointExporter.export = export
