"""Batched indexing that exports as a single ONNX operator."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Index `(batch, rows, channels)` values with `(batch, count)` indices."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))
