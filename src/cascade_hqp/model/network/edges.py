"""Histograms of oriented gradients in and around boxes.

The backbone's patches are 14 pixels wide, so its features barely change when a box shifts by a few pixels.
Gradients resolve such shifts, and the shape of objects that fill only one patch.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.pooling import rescale_about_center, sample_grid

_CONTEXT = 1.5
_CROP_SIZE = 18  # Gradients across a crop.
_LINE_CELLS, _STEP_CELLS = 9, 6
_DIRECTIONS = 4

HISTOGRAM_SIZES = {"lines": _DIRECTIONS * _LINE_CELLS**2, "steps": 2 * _DIRECTIONS * _STEP_CELLS**2}


def compute_edge_histograms(pixels: FeatureMap, boxes: Tensor) -> dict[str, Tensor]:
    """Return two zero-mean `(batch, queries, size)` histograms of each box.

    `lines` holds unsigned gradients over all color channels, and `steps` holds signed gradients of brightness.
    """
    samples = sample_grid(pixels, rescale_about_center(boxes, _CONTEXT), 2 * (_CROP_SIZE + 1))
    crops = F.avg_pool2d(samples.flatten(0, 1).unflatten(2, (2 * (_CROP_SIZE + 1), -1)), 2)
    diagonal = crops[..., 1:, 1:] - crops[..., :-1, :-1]
    antidiagonal = crops[..., 1:, :-1] - crops[..., :-1, 1:]
    horizontal = (diagonal - antidiagonal) / math.sqrt(2)
    vertical = (diagonal + antidiagonal) / math.sqrt(2)
    gradients = torch.stack([horizontal, diagonal, vertical, antidiagonal], dim=1)

    unsigned = gradients.square().sum(2).sqrt()
    signed = gradients.mean(2)
    # An edge has a gradient in most directions, so only the excess of the strongest ones is kept.
    unsigned = unsigned - unsigned.amin(1, keepdim=True)
    signed = (torch.cat([signed, -signed], dim=1) - signed.abs().amax(1, keepdim=True) / 2).relu()
    return {
        "lines": _pool_histograms(unsigned, _LINE_CELLS, boxes),
        "steps": _pool_histograms(signed, _STEP_CELLS, boxes),
    }


def _pool_histograms(magnitudes: Tensor, cells: int, boxes: Tensor) -> Tensor:
    histograms = F.avg_pool2d(magnitudes, _CROP_SIZE // cells).sqrt().flatten(1).unflatten(0, boxes.shape[:2])
    return histograms - histograms.mean(-1, keepdim=True)
