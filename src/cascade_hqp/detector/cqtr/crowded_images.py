"""Large images with more objects than the native view has queries.

Such a view has many false positives and false negatives, so it mainly serves to position the windows.
Objects that those windows truncate each get a detail window.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torchvision import ops

from cascade_hqp.detector.cqtr.settings import MAX_VOTE_POWER, MAX_WINDOWS, CqtrSettings
from cascade_hqp.detector.cqtr.trajectories import ViewTrace
from cascade_hqp.detector.cqtr.zoom import MIN_EDGE_MARGIN, select_windows_greedily
from cascade_hqp.structures.views import Size, Window, compute_edge_margins

MIN_OCCUPANCY = 0.25
MAX_MAGNIFICATION = 0.75
NATIVE_WEIGHT = 0.02
# Reducing the objects per view helps more than adding pixels, so these views are small and numerous.
WINDOW_SCALE = 0.8  # Of `view_scale`.
DETAIL_WINDOW_SCALE = 0.55  # Of `view_scale`.
WINDOW_MAGNIFICATION = 1.15
_CONTEXT_SCALE = 1.5


def is_crowded(native: ViewTrace) -> bool:
    """Return whether the native view is downscaled and has too few free queries."""
    return (
        native.view.magnification < MAX_MAGNIFICATION
        and native.trajectories.compute_occupancy() > MIN_OCCUPANCY
    )


def adapt_settings(settings: CqtrSettings) -> CqtrSettings:
    """Return `settings` as they apply to a crowded image."""
    return replace(
        settings,
        shrink=False,
        # The native view has no query for many of the objects, so it underestimates the zoom priorities.
        max_windows=min(settings.max_windows * 4 // 3, MAX_WINDOWS),
        min_demand=settings.min_demand / 3,
        # False negatives are more frequent than false positives here, so favor high scores.
        vote_power=min(settings.vote_power * 3, MAX_VOTE_POWER),
    )


def compute_view_weights(traces: Sequence[ViewTrace]) -> list[float]:
    """Return each view's fusion weight, which falls with its query occupancy and is lowest for the native view."""
    native, *others = (max(1 - trace.trajectories.compute_occupancy(), 0.1) ** 4 for trace in traces)
    return [NATIVE_WEIGHT * native, *others]


def select_detail_windows(
    traces: Sequence[ViewTrace], size: Size, *, limit: int, min_priority: float
) -> list[Window]:
    """Return windows for an input of `size`, centered on confident objects that every window truncates."""
    image_size = traces[0].view.window_size
    boxes = torch.cat([trace.trajectories.boxes_xyxy[-1] for trace in traces])
    priorities = torch.cat([trace.trajectories.scores[-1].amax(1) for trace in traces]) ** 4
    for trace in traces[1:]:
        if trace.view.window_size != image_size:
            margins = compute_edge_margins(boxes, torch.tensor([trace.view.window]), image_size)[0]
            priorities *= 1 - (margins / MIN_EDGE_MARGIN).clamp(0, 1)
    keep = priorities > 0.01
    boxes = boxes[keep]
    priorities = priorities[keep]
    if not len(boxes):
        return []

    # A detail window covers one to two image pixels per input pixel. A wider one would be crowded too.
    image_extent = torch.tensor(image_size)
    input_size = torch.tensor(size)
    window_scales = (
        (_CONTEXT_SCALE * (boxes[:, 2:] - boxes[:, :2]) / input_size).amax(1, keepdim=True).clamp(1, 2)
    )
    window_sizes = (window_scales * input_size).minimum(image_extent).round()
    corners = (
        ((boxes[:, :2] + boxes[:, 2:] - window_sizes) / 2)
        .clamp(min=0)
        .minimum(image_extent - window_sizes)
        .round()
    )
    windows = torch.cat([corners, corners + window_sizes], dim=1)

    # The zoom windows target small objects, so favor large objects that fill enough of the detail window.
    box_sizes = ops.box_area(boxes).sqrt()
    priorities *= (box_sizes / (0.4 * math.sqrt(math.prod(size)))).clamp(max=1)
    size_weights = (box_sizes / (0.3 * ops.box_area(windows).sqrt()[:, None])).clamp(max=1)
    coverage = (compute_edge_margins(boxes, windows, image_size) / MIN_EDGE_MARGIN).clamp(0, 1) * size_weights
    return select_windows_greedily(windows, coverage, priorities, limit=limit, min_priority=min_priority)
