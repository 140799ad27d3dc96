"""Padding of examples of different sizes into one batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.core.errors import InputError

# Trainer pads with the same value when it concatenates evaluation batches.
NO_OBJECT = -100


def stack_padded(tensors: Sequence[Tensor], fill: int = 0) -> Tensor:
    """Stack tensors of equal rank, padding the end of every dimension."""
    shapes = [tensor.shape for tensor in tensors]
    padded_shape = tuple(max(sizes) for sizes in zip(*shapes, strict=True))
    if all(shape == padded_shape for shape in shapes):
        return torch.stack(list(tensors))
    batch = tensors[0].new_full((len(tensors), *padded_shape), fill)
    for index, tensor in enumerate(tensors):
        batch[index][tuple(slice(size) for size in tensor.shape)] = tensor
    return batch


def pad_examples(examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Collate the outputs of `CascadeHqpImageProcessor.encode_sample` into a batch for the model."""
    batch: dict[str, Any] = {}
    for key in examples[0]:
        values = [example[key] for example in examples]
        if isinstance(values[0], Mapping):
            batch[key] = pad_examples(values)
        else:
            batch[key] = stack_padded(values, NO_OBJECT if key == "class_labels" else 0)
    return batch


def pad_to_size(pixels: Tensor, height: int, width: int) -> Tensor:
    """Pad the last two dimensions with zeros at the bottom and the right."""
    input_height, input_width = pixels.shape[-2:]
    if input_height > height or input_width > width:
        raise InputError(
            f"pad_size has height {height} and width {width}, but a resized image has {input_height} and "
            f"{input_width}. Raise pad_size, or set size to a `max_height` and `max_width` within it."
        )
    return F.pad(pixels, (0, width - input_width, 0, height - input_height))
