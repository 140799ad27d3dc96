"""Embeds labelled boxes for the label check. Each is cropped and resized, so a small object gets as much detail."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from cascade_hqp.data.formats.project import BoxXyxy
from cascade_hqp.io.images import load_image
from cascade_hqp.metrics.box_classifier import pack_box_embeddings
from cascade_hqp.model.network.backbone import extract_features
from cascade_hqp.training.initialization import load_checkpoint

_CROP_SIZE = 84
_CONTEXT_FRACTION = 0.1
_LAYOUT_WEIGHT = 0.25
_THUMBNAIL_SIZE = 6
_THUMBNAIL_WEIGHT = 0.5
_COLOR_LEVELS = 4
_BATCH_SIZE = 16


class CropEmbedder:
    """Uses the backbone of `checkpoint`, which is never fitted to the labels that it checks."""

    def __init__(self, checkpoint: str, device: torch.device) -> None:
        model, processor = load_checkpoint(checkpoint)
        self._backbone: Any = model.model.backbone.to(device).eval()
        self._mean, self._std = list(processor.image_mean), list(processor.image_std)

    def embed_boxes(self, image_path: Path, boxes: Sequence[BoxXyxy]) -> np.ndarray:
        """Return `pack_box_embeddings` of `boxes`, of which there must be at least one."""
        image = load_image(image_path)
        features, colors = [], []
        for batch in batched(boxes, _BATCH_SIZE):
            pixels = torch.stack([TF.pil_to_tensor(_crop_box(image, box)) for box in batch]) / 255
            features.append(self._extract_features(pixels))
            colors.append(compute_color_descriptors(pixels))
        shapes = compute_shape_descriptors(np.array(boxes), image.size)
        return pack_box_embeddings(torch.cat(features).numpy(force=True), torch.cat(colors).numpy(), shapes)

    @torch.no_grad()
    def _extract_features(self, pixels: Tensor) -> Tensor:
        pixels = TF.normalize(pixels, self._mean, self._std).to(self._backbone.device)
        features = extract_features(self._backbone, pixels, None).values.float()
        center = _trim_border(features, 1 / 6).mean((2, 3))
        quadrants = F.adaptive_avg_pool2d(features, 2).flatten(1)  # These tell left from right.
        return torch.cat([center, _LAYOUT_WEIGHT * quadrants], dim=1)


def compute_color_descriptors(pixels: Tensor) -> Tensor:
    """Return a thumbnail of each `(3, size, size)` crop from 0 to 1, and the color histogram of its center."""
    thumbnails = F.adaptive_avg_pool2d(_trim_border(pixels, 1 / 14), _THUMBNAIL_SIZE).flatten(1)
    levels = (_trim_border(pixels, 1 / 4) * _COLOR_LEVELS).long().clamp(max=_COLOR_LEVELS - 1)
    red, green, blue = levels.flatten(2).unbind(1)
    bins = (red * _COLOR_LEVELS + green) * _COLOR_LEVELS + blue
    histograms = F.one_hot(bins, _COLOR_LEVELS**3).float().mean(1)
    return torch.cat([_THUMBNAIL_WEIGHT * thumbnails, histograms.sqrt()], dim=1)


def compute_shape_descriptors(boxes_xyxy: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Return the logarithms of each box's size relative to the image, and of its aspect ratio."""
    log_sizes = np.log((boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).clip(min=1))
    relative_sizes = log_sizes.mean(1) - np.log(image_size).mean()
    return np.stack([relative_sizes, log_sizes[:, 0] - log_sizes[:, 1]], axis=1)


def _trim_border(maps: Tensor, fraction: float) -> Tensor:
    size = maps.shape[-1]
    margin = int(fraction * size)
    return maps[..., margin : size - margin, margin : size - margin]


def _crop_box(image: Image.Image, box: BoxXyxy) -> Image.Image:
    corners = np.reshape(box, (2, 2))
    margin = _CONTEXT_FRACTION * (corners[1] - corners[0])
    left, top = (corners[0] - margin).clip(0, np.subtract(image.size, 1))
    right, bottom = (corners[1] + margin).clip((left + 1, top + 1), image.size)
    return image.resize((_CROP_SIZE, _CROP_SIZE), Image.Resampling.BICUBIC, (left, top, right, bottom))
