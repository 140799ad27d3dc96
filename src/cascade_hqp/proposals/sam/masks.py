"""Boxes and stability from `(..., rows, columns)` mask logits."""

import torch
from torch import Tensor


def compute_stability(logits: Tensor) -> Tensor:
    """Return each mask's area at the logit threshold +1, divided by its area at -1."""
    strict_area, loose_area = (
        (logits > threshold).flatten(-2).sum(-1, dtype=torch.int32) for threshold in (1, -1)
    )
    return strict_area / loose_area.clamp(min=1)


def masks_to_boxes(logits: Tensor) -> Tensor:
    """Return `xyxy` boxes, in cells, around the positive logits. An empty mask's box has no area.

    An edge lies where the row or column maxima cross zero, which is finer than a cell.
    """
    (left, right), (top, bottom) = (_find_positive_span(logits.amax(dim).float()) for dim in (-2, -1))
    return torch.stack([left, top, right, bottom], dim=-1)


def _find_positive_span(profile: Tensor) -> tuple[Tensor, Tensor]:
    start, end = (
        _find_first_zero_crossing(profile),
        profile.shape[-1] - _find_first_zero_crossing(profile.flip(-1)),
    )
    return start, torch.where(profile.amax(-1) > 0, end, start)


def _find_first_zero_crossing(profile: Tensor) -> Tensor:
    first = (profile > 0).byte().argmax(-1, keepdim=True)
    inside, outside = profile.gather(-1, first), profile.gather(-1, (first - 1).clamp(min=0))
    return torch.where(first > 0, first + 0.5 - inside / (inside - outside), 0.0)[..., 0]
