"""Scaled dot-product attention whose key dimension may exceed its value dimension."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional as F

# The fused kernels require one head dimension for query, key and value, which is a multiple of this.
HEAD_SIZE_MULTIPLE = 8
_QUERY_CHUNK_SIZE = 1024  # Bounds the memory of the attention scores on the CPU.


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, attention_mask: Tensor | None = None
) -> Tensor:
    """Return `softmax(scale * query @ key.mT) @ value`, for `(batch, heads, length, size)` tensors."""
    # On the CPU, two matmuls are up to three times as fast as the fused kernel in bfloat16.
    if query.is_cpu and attention_mask is not None:
        return ((query * scale) @ key.mT).masked_fill(~attention_mask, -torch.inf).softmax(-1) @ value
    if query.is_cpu and query.dtype != torch.float32:
        key = key.contiguous()
        value = value.contiguous()
        chunks = (query * scale).split(_QUERY_CHUNK_SIZE, 2)
        return torch.cat([(chunk @ key.mT).softmax(-1) @ value for chunk in chunks], dim=2)
    value_size = value.shape[-1]
    padded_size = math.ceil(key.shape[-1] / HEAD_SIZE_MULTIPLE) * HEAD_SIZE_MULTIPLE
    query, key, value = (_pad_head_dimension(tensor, padded_size) for tensor in (query, key, value))
    with disable_cudnn_attention(query):
        attended = F.scaled_dot_product_attention(query, key, value, attention_mask, scale=scale)
    return attended[..., :value_size]


@contextmanager
def disable_cudnn_attention(query: Tensor) -> Iterator[None]:
    """Select another fused kernel for a CUDA `query`: cuDNN builds an execution plan for each new input shape."""
    if not query.is_cuda or torch.compiler.is_compiling() or not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def _pad_head_dimension(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else F.pad(tensor, (0, size - tensor.shape[-1]))
