"""Helpers for code that takes NumPy arrays and tensors alike, and imports PyTorch only for tensors."""

from typing import Any

import numpy as np


def get_array_module(values: Any) -> Any:
    """Return `numpy` for an array and `torch` for a tensor."""
    if isinstance(values, np.ndarray):
        return np
    import torch

    return torch


def create_like(like: Any, values: Any) -> Any:
    """Return `values` as an array or tensor with the type, dtype and device of `like`."""
    return np.array(values, like.dtype) if isinstance(like, np.ndarray) else like.new_tensor(values)
