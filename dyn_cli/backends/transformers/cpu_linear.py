"""Faster linear layers for a float32 model on a CPU.

With few streams, a step's time goes into reading the weights from memory. These layers store them
in a layout that is quick to read, and in 16 bits where that loses nothing.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

_TYPICAL_BATCH_SIZE = 8  # a hint for oneDNN's choice of weight layout
# float16 holds a bfloat16 checkpoint's weights exactly, except for a few that are close to zero.
# Rounding real float32 weights would give an error of about 2e-4.
_MAX_RELATIVE_ERROR = 1e-5


class PackedLinear(nn.Module):
    """A linear layer with float32 weights in oneDNN's layout."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(
            linear.weight.data, _TYPICAL_BATCH_SIZE
        )
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self.weight, self.bias, "none", [], ""
        )
        return outputs


class HalfWeightLinear(nn.Module):
    """A linear layer with float16 weights in FBGEMM's layout. It still computes in float32."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed: Any = torch.ops.quantized.linear_prepack_fp16(linear.weight.data, linear.bias)
        # Models read `weight` for its type and its device, and must not compute with it.
        self.weight = linear.weight.new_empty(0)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(inputs, self._packed)
        return outputs


def replace_linear_layers(model: nn.Module) -> None:
    """Replace each of the model's large linear layers with the fastest kind that suits it."""
    has_half, has_packed = _works(HalfWeightLinear), _works(PackedLinear)
    if not (has_half or has_packed):
        log.info("Using plain linear layers, because this torch cannot pack weights on this CPU.")
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            # Skip the routers of mixture-of-experts models: they are too small to matter, and the
            # model's code reads their `weight` directly.
            if type(child) is not nn.Linear or not name.endswith(("proj", "lm_head")):
                continue
            if has_half and _fits_in_half(child.weight):
                setattr(parent, name, HalfWeightLinear(child))
            elif has_packed:
                setattr(parent, name, PackedLinear(child))


def _works(kind: type[PackedLinear | HalfWeightLinear]) -> bool:
    """Try a small layer, because these operators are private to torch, and not on every CPU."""
    linear, inputs = nn.Linear(32, 16).half().float().requires_grad_(False), torch.randn(1, 3, 32)
    try:
        torch.testing.assert_close(kind(linear)(inputs), linear(inputs))
    except (AssertionError, AttributeError, RuntimeError):
        return False
    return True


def _fits_in_half(weight: Tensor) -> bool:
    error = weight.half().float().sub_(weight).norm()
    return bool(error <= _MAX_RELATIVE_ERROR * weight.norm())
