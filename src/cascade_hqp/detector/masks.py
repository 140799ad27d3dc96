"""SAM's mask for each box of any detector."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torchvision import ops

from cascade_hqp.core.devices import Device
from cascade_hqp.io.images import ImageSource, load_reduced_image
from cascade_hqp.proposals.proposer import SamProposer
from cascade_hqp.proposals.settings import ProposalSettings
from cascade_hqp.structures.masks import Masks
from cascade_hqp.structures.views import Size, Window

# The minimum ratio of a box's long edge to the size of the window that SAM embeds.
_MIN_BOX_FRACTION = 1 / 16
# A smaller window would only be upsampled, which adds no detail.
_MIN_WINDOW_SIZE = 256
# The fraction of its box's size by which a mask may exceed it. Pixels beyond belong to other objects.
_MARGIN = 0.05


def segment_boxes(
    image: ImageSource,
    boxes_xyxy: Tensor,
    settings: ProposalSettings | None = None,
    device: Device | None = None,
) -> Masks:
    """Return the mask of the object in each pixel box.

    Args:
        image: The image that the boxes were found in.
        boxes_xyxy: `(N, 4)`. Without any, SAM is not loaded.
        settings: Name the SAM and its precision. By default, ViT-B.
        device: Where SAM runs.
    """
    loaded_image = load_reduced_image(image)
    proposer = SamProposer(settings or ProposalSettings(), device=device)
    size = loaded_image.width, loaded_image.height
    boxes_xyxy = boxes_xyxy.float().cpu()
    regions = compute_mask_regions(boxes_xyxy, size)
    window_groups = list(group_regions_into_windows(regions, size))

    def generate_crops() -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
        for window, indices in window_groups:
            embedded = proposer.embed(loaded_image, window)
            logits = embedded.predict_mask_logits(boxes_xyxy[indices], best_fit=True)
            for mask_logits, region in zip(logits, regions[indices].tolist(), strict=True):
                yield embedded.crop_mask(mask_logits, region), region[:2]

    order = [index for _, indices in window_groups for index in indices.tolist()]
    return Masks.from_crops(size, generate_crops())[np.argsort(order)]


def compute_mask_regions(boxes_xyxy: Tensor, size: Size) -> Tensor:
    """Return the integer `xyxy` region, at least one pixel, that each box's mask may cover."""
    margins = _MARGIN * (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2])
    expanded = ops.clip_boxes_to_image(boxes_xyxy + torch.cat([-margins, margins], dim=1), size[::-1])
    top_left = expanded[:, :2].floor().long().minimum(torch.tensor(size) - 1)
    return torch.cat([top_left, expanded[:, 2:].ceil().long().maximum(top_left + 1)], dim=1)


def group_regions_into_windows(regions: Tensor, size: Size) -> Iterator[tuple[Window, Tensor]]:
    """Yield the windows to embed, each with the indices of the regions that it contains.

    The smallest pending region determines the next window, which also takes every other region inside it.
    """
    long_edges = (regions[:, 2:] - regions[:, :2]).amax(1)
    pending = long_edges.argsort(stable=True)
    while len(pending):
        window_length = max(round(int(long_edges[pending[0]]) / _MIN_BOX_FRACTION), _MIN_WINDOW_SIZE)
        # A window of most of the image costs as much as the whole image, which contains every region.
        window_size = torch.tensor(size).clamp(
            max=window_length if window_length < 0.75 * max(size) else max(size)
        )
        center = regions[pending[0]].view(2, 2).sum(0) // 2
        top_left = (center - window_size // 2).clamp(min=0).minimum(torch.tensor(size) - window_size)
        is_inside = (
            (regions[pending, :2] >= top_left) & (regions[pending, 2:] <= top_left + window_size)
        ).all(1)
        left, top, right, bottom = torch.cat([top_left, top_left + window_size]).tolist()
        yield (left, top, right, bottom), pending[is_inside]
        pending = pending[~is_inside]
