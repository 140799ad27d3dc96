"""Selection of the windows to run again at a higher resolution."""

import torch
from torch import Tensor
from torchvision import ops

from cascade_hqp.detector.cqtr.trajectories import Trajectories
from cascade_hqp.structures.tiling import compute_grid_windows
from cascade_hqp.structures.views import Size, View, Window, compute_edge_margins

SMALL_BOX_FRACTION = 0.08  # The normalized box size whose weight is 0.5.
POSITIONS_PER_AXIS = 17  # Candidate positions on each axis.
MIN_EDGE_MARGIN = 0.03  # A box closer to a window edge, as a fraction of it, may be truncated.
FULL_CONTEXT_MARGIN = 0.08  # A box this far from every window edge has a coverage of 1.


def compute_small_box_weights(boxes_xyxy: Tensor, view: View) -> Tensor:
    """Return a weight for each box, from 1 if it is tiny in `view` to 0 if it is large."""
    box_sizes = ops.box_area(view.normalize_boxes(boxes_xyxy)).sqrt()
    return 1 / (1 + (box_sizes / SMALL_BOX_FRACTION) ** 4)


def compute_query_priorities(trajectories: Trajectories, view: View) -> Tensor:
    """Return `(queries,)` priorities, which are high for small boxes with uncertain scores."""
    max_scores = trajectories.scores.amax((0, 2))
    certainty = trajectories.scores[-1].amax(1) * trajectories.compute_convergence()
    return compute_small_box_weights(trajectories.boxes_xyxy[-1], view) * max_scores * (1 - certainty)


def select_zoom_windows(
    boxes_xyxy: Tensor,
    priorities: Tensor,
    image_size: Size,
    window_size: Size,
    *,
    limit: int,
    min_priority: float,
) -> list[Window]:
    """Select up to `limit` windows of `window_size`, each covering at least `min_priority` more."""
    windows = torch.tensor(
        compute_grid_windows(image_size, window_size, (POSITIONS_PER_AXIS, POSITIONS_PER_AXIS))
    ).float()
    coverage = compute_edge_margins(boxes_xyxy, windows, image_size).div(FULL_CONTEXT_MARGIN).clamp(0, 1)
    return select_windows_greedily(windows, coverage, priorities, limit=limit, min_priority=min_priority)


def select_windows_greedily(
    windows: Tensor, coverage: Tensor, priorities: Tensor, *, limit: int, min_priority: float
) -> list[Window]:
    """Select greedily. `coverage` is `(windows, boxes)`: the fraction of a box's priority that a window covers."""
    selected: list[Window] = []
    for _ in range(limit):
        gain, best_index = (coverage @ priorities).max(0)
        if gain < min_priority:
            break
        left, top, right, bottom = windows[best_index].int().tolist()
        selected.append((left, top, right, bottom))
        priorities = priorities * (1 - coverage[best_index])
    return selected
