"""Linear layers with weights laid out for oneDNN, which speeds up small batches on a CPU."""

import logging

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

_TYPICAL_ROWS = 8


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, _TYPICAL_ROWS)
        self.bias = linear.bias

    def forward(self, rows: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows, self.weight, self.bias, "none", [], ""
        )
        return result


def pack_linear_layers(model: nn.Module) -> None:
    """For float32 on a CPU. The operators are private to torch, so they are tried out first."""
    trial, rows = nn.Linear(32, 16), torch.randn(1, 3, 32)
    try:
        torch.testing.assert_close(PackedLinear(trial)(rows), trial(rows))
    except (AssertionError, AttributeError, RuntimeError) as error:
        log.info("This torch cannot pack weights for oneDNN, so they stay as they are: %s", error)
        return
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            # Routers of expert models read `weight` directly, and are too small to matter.
            if type(child) is nn.Linear and name.endswith(("proj", "lm_head")):
                setattr(parent, name, PackedLinear(child))
