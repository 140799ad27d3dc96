"""The proposal head's loss and the detail branch's pooling, against hand-calculated values."""

import math

import pytest
import torch
from torchvision import ops

from cascade_hqp.model.loss.proposals import compute_proposal_loss
from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.pooling import sample_grid
from cascade_hqp.model.network.proposal_head import DenseBoxes
from cascade_hqp.model.network.queries import Anchors

GRID = FeatureMap.from_unpadded(torch.zeros(1, 1, 1, 2))
# Two cells side by side. Each predicts the top half of itself, at a score of one half.
DENSE = DenseBoxes(
    torch.zeros(1, 2, 1),
    torch.tensor([[[[0, 0, 0.5, 0.5]], [[0.5, 0, 1, 0.5]]]]),
    GRID.compute_cell_centers(),
    GRID.valid_size,
)
LEFT, RIGHT = [0.25, 0.5, 0.5, 1], [0.75, 0.5, 0.5, 1]
OBJECT, BACKGROUND = 2 * math.log(2) + 4 * 0.5, 0.1 * 0.5**2 * math.log(2)


def create_targets(*boxes, **flags):
    labels = {"class_labels": torch.zeros(1, len(boxes)).long(), "boxes": torch.tensor([boxes])}
    return Targets.from_labels(labels | {name: torch.tensor([values]) for name, values in flags.items()}, 1)


def test_labels_supervise_central_cells_and_sam_the_rest():
    assert compute_proposal_loss(DENSE, create_targets(LEFT), None).item() == pytest.approx(
        OBJECT + BACKGROUND
    )
    sam = Anchors(torch.tensor([[LEFT, RIGHT]]), torch.ones(1, 2).bool())
    assert compute_proposal_loss(DENSE, create_targets(LEFT), sam).item() == pytest.approx(
        OBJECT + BACKGROUND + 4 * 2 * 0.5
    )


def test_top_anchors_are_padded_for_small_map():
    top_anchors = DENSE.select_top_anchors(4)
    assert top_anchors.valid.tolist() == [[True, True, False, False]]
    assert sorted(top_anchors.boxes[top_anchors.valid].tolist()) == [
        [0.25, 0.25, 0.5, 0.5],
        [0.75, 0.25, 0.5, 0.5],
    ]


def test_crowd_is_not_background():
    assert compute_proposal_loss(
        DENSE, create_targets(LEFT, RIGHT, iscrowd=[0, 1]), None
    ).item() == pytest.approx(OBJECT)


def test_sample_grid_equals_roi_align_with_one_sample():
    values = torch.randn(1, 3, 10, 12, generator=torch.Generator().manual_seed(0))
    padded = FeatureMap(values, torch.tensor([[8.0, 10]]))
    expected = ops.roi_align(values, [torch.tensor([[2.0, 1, 6, 7]])], 3, sampling_ratio=1, aligned=True)
    torch.testing.assert_close(
        sample_grid(padded, torch.tensor([[[0.5, 0.4, 0.5, 0.6]]]), 3)[0], expected.flatten(2)
    )
