"""Features under boxes. Boxes are `(batch, queries, 4)` `cxcywh`, normalized to each image."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision import ops

from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.structures.boxes import cxcywh_to_xyxy


def rescale_about_center(boxes: Tensor, factor: float) -> Tensor:
    """Multiply each box's width and height by `factor`, keeping its center."""
    return boxes * boxes.new_tensor([1, 1, factor, factor])


def compute_cell_coverage(features: FeatureMap, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fraction of each row and of each column that each box covers, `(batch, queries, cells)`."""
    corners = cxcywh_to_xyxy(boxes).clamp(0, 1) * features.valid_size.repeat(1, 2)[:, None]
    coverages = []
    for axis, cell_count in ((1, features.values.shape[2]), (0, features.values.shape[3])):
        grid_lines = torch.arange(cell_count + 1, device=boxes.device)
        coverages.append(grid_lines.clamp(corners[..., axis, None], corners[..., axis + 2, None]).diff())
    return coverages[0], coverages[1]


def compute_bin_weights(
    features: FeatureMap, boxes: Tensor, bins: int, samples_per_bin: int = 4
) -> tuple[Tensor, Tensor]:
    """Return how much each row and each column counts in each bin of RoIAlign.

    Bilinear sampling is separable, so RoIAlign is two matrix products. That form is several times faster to
    differentiate on a CPU than torchvision's kernel, and exports to ONNX with a free batch size.

    Returns:
        `(batch, queries, bins, rows)` and `(batch, queries, bins, columns)`.
    """
    sample_count = bins * samples_per_bin
    offsets = (torch.arange(sample_count, device=boxes.device) + 0.5) / sample_count - 0.5
    weights = []
    for axis, cell_count in ((1, features.values.shape[2]), (0, features.values.shape[3])):
        valid_size = features.valid_size[:, axis, None, None]
        points = (boxes[..., axis, None] + boxes[..., axis + 2, None] * offsets) * valid_size - 0.5
        is_inside = (points >= -1) & (points <= valid_size)
        points = torch.minimum(points.clamp(min=0), valid_size - 1)
        distance = (points[..., None] - torch.arange(cell_count, device=boxes.device)).abs()
        bilinear_weights = (is_inside[..., None].float() - distance).clamp(min=0)
        weights.append(
            bilinear_weights.unflatten(2, (bins, samples_per_bin)).mean(3).to(features.values.dtype)
        )
    return weights[0], weights[1]


def pool_roi_align(features: FeatureMap, boxes: Tensor, bins: int) -> Tensor:
    """Return RoIAlign as `(batch, queries, channels, bins, bins)`."""
    by_row, by_column = compute_bin_weights(features, boxes, bins)
    _, channels, _, columns = features.values.shape
    row_pooled = by_row.flatten(1, 2) @ features.values.transpose(1, 2).flatten(2)
    pooled = row_pooled.reshape(boxes.shape[0], -1, bins * channels, columns) @ by_column.mT
    return pooled.unflatten(2, (bins, channels)).transpose(2, 3)


def pool_roi_max(features: FeatureMap, boxes: Tensor, bins: int) -> Tensor:
    """Return RoIPool (Eq. 5) as `(batch, queries, channels, bins, bins)`."""
    valid_size = features.valid_size.repeat(1, 2)[:, None]
    cells = torch.minimum((cxcywh_to_xyxy(boxes) * valid_size - 0.5).clamp(min=0), valid_size - 1)
    pooled = ops.roi_pool(features.values.float(), list(cells), bins)
    return pooled.unflatten(0, boxes.shape[:2]).to(features.values.dtype)


def pool_roi_mean(features: FeatureMap, boxes: Tensor) -> Tensor:
    """Return the mean feature under each box, `(batch, queries, channels)`."""
    by_row, by_column = compute_bin_weights(features, boxes, bins=1, samples_per_bin=32)
    return (by_row.mT * by_column).flatten(2) @ features.values.flatten(2).mT


def sample_grid(features: FeatureMap, boxes: Tensor, bins: int) -> Tensor:
    """Return one bilinear sample a bin, `(batch, queries, channels, bins * bins)`, in float32.

    Its cost does not grow with the map, so it suits fine maps.
    """
    offsets = (torch.arange(bins, device=boxes.device) + 0.5) / bins - 0.5
    offsets = torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"), dim=-1).flatten(0, 1)
    valid_fraction = features.valid_size / FeatureMap.from_unpadded(features.values).valid_size
    points = (boxes[:, :, None, :2] + boxes[:, :, None, 2:] * offsets) * valid_fraction[:, None, None]
    values, grid = features.values.float(), 2 * points - 1
    if values.is_mps and (values.requires_grad or grid.requires_grad):
        # In PyTorch 2.11, MPS has no `grid_sampler_2d_backward`.
        samples = F.grid_sample(values.cpu(), grid.cpu(), align_corners=False).to(values.device)
    else:
        samples = F.grid_sample(values, grid, align_corners=False)
    return samples.transpose(1, 2)
