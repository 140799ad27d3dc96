"""Float32 linear layers through oneDNN, for inference on x86 CPUs.

PyTorch's default library, MKL, is tuned for Intel's CPUs only. No weight is copied or prepacked, so a weight update
cannot leave a stale copy behind.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# oneDNN reorders the weight on each call, which fewer input rows do not amortize.
_MIN_ROW_COUNT = 192


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` that calls `apply_linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


def convert_linear_layers(model: nn.Module) -> None:
    """Make each `nn.Linear` of `model` a `OneDnnLinear`, in place. Parameters and their names are unchanged."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear


def apply_linear(
    values: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Literal["none", "gelu"] = "none"
) -> Tensor:
    """Return `F.linear(values, weight, bias)` after `activation`, through oneDNN where that applies."""
    if _can_use_onednn(values, weight, bias):
        algorithm = "none" if activation == "gelu" else ""  # GELU without the tanh approximation.
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(
            values.contiguous(), weight.contiguous(), bias, activation, [], algorithm
        )
    outputs = F.linear(values, weight, bias)
    return F.gelu(outputs) if activation == "gelu" else outputs


def _can_use_onednn(values: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """oneDNN's operator has no gradient, no autocast rule and no ONNX translation."""
    if not _HAS_ONEDNN or torch.compiler.is_compiling() or not values.is_cpu or torch.jit.is_tracing():
        return False
    tensors = [values, weight] if bias is None else [values, weight, bias]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False
    return (
        all(tensor.dtype == torch.float32 and type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and weight.numel() > 0
        and values.numel() >= _MIN_ROW_COUNT * values.shape[-1]
    )
