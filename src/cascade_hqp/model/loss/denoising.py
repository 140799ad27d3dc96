"""Cascade denoising (section 3.5)."""

import torch
from torch import Tensor

from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.structures.boxes import compute_box_iou, cxcywh_to_xyxy


def add_box_noise(boxes: Tensor, noise: float) -> Tensor:
    """Shift each center by up to `noise` half-sizes and rescale each size by up to `noise`, as DN-DETR does."""
    sizes = boxes[..., 2:]
    jitter = (2 * torch.rand_like(boxes) - 1) * noise * torch.cat([sizes / 2, sizes], dim=-1)
    return (boxes + jitter).clamp(1e-4, 1)


def compute_layer_threshold(config: CascadeHqpConfig, layer: int) -> float:
    """Return the IoU that the zero-based `layer` should reach (Eq. 7)."""
    progress = layer / max(config.decoder_layers - 1, 1)
    return config.cascade_first_iou + (config.cascade_last_iou - config.cascade_first_iou) * progress


@torch.no_grad()
def compute_cascade_weights(
    config: CascadeHqpConfig, layer: int, boxes: Tensor, target_boxes: Tensor
) -> Tensor:
    """Weight each denoising query by how far its box is above the layer's threshold (Eq. 8, 9)."""
    iou = compute_box_iou(cxcywh_to_xyxy(boxes), cxcywh_to_xyxy(target_boxes))
    return torch.sigmoid((iou - compute_layer_threshold(config, layer)) / config.cascade_temperature)


def build_group_attention_mask(groups: Tensor, valid: Tensor) -> Tensor:
    """Return the mask by which each query attends to itself and to the valid queries of its group.

    Args:
        groups: `(queries,)` group indices.
        valid: `(batch, queries)`, false for padding.
    """
    index = torch.arange(groups.shape[0], device=groups.device)
    return (groups[:, None] == groups) & valid[:, None] | (index[:, None] == index)
