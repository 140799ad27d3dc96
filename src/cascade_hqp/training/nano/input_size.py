"""The nano model's input size and tiling, chosen from the sizes of the labelled objects."""

import math
from collections.abc import Sequence

import torch
from torchvision import ops

from cascade_hqp.structures.detections import GroundTruth

INPUT_SIZES = (256, 320, 416, 512, 640, 896)
# The size in input pixels that three quarters of the objects should reach, and below which tiles are worth their time.
_TARGET_OBJECT_SIZE, _MIN_OBJECT_SIZE = 24, 12
# More magnification of the original pixels adds time and no detail.
_MAX_MAGNIFICATION = 1.5


def choose_input_size(
    ground_truths: Sequence[GroundTruth], image_sizes: Sequence[tuple[int, int]]
) -> tuple[int, float]:
    """Return the long side of the model's input, and the processor's `zoom`, which is above 1 for tiling."""
    long_sides = torch.tensor([max(size) for size in image_sizes]).float()
    relative_sizes = torch.cat(
        [
            ops.box_area(ground_truth.boxes_xyxy[~ground_truth.iscrowd]).sqrt() / long_side
            for ground_truth, long_side in zip(ground_truths, long_sides, strict=True)
        ]
    )
    small_size = float(relative_sizes.kthvalue(len(relative_sizes) // 4 + 1).values.clamp(min=1e-6))
    required_size = min(_TARGET_OBJECT_SIZE / small_size, _MAX_MAGNIFICATION * float(long_sides.median()))
    input_size = next((size for size in INPUT_SIZES if size >= required_size), INPUT_SIZES[-1])
    zoom = min(required_size, float(long_sides.median())) / input_size
    if small_size * input_size >= _MIN_OBJECT_SIZE or zoom < math.sqrt(2):
        return input_size, 1.0
    return input_size, round(zoom, 1)
