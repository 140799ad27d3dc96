"""The learned maps and the jittered anchors, against hand-calculated values."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cascade_hqp.model.loss.criterion import Criterion, sample_jittered_anchors
from cascade_hqp.model.loss.denoising import build_group_attention_mask
from cascade_hqp.model.loss.dense import compute_class_map_loss, compute_instance_map_loss
from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.pooling import compute_cell_coverage
from cascade_hqp.model.network.proposal_head import InitialAnchors
from cascade_hqp.model.network.queries import Anchors, compute_group_indices
from tests.support.tiny import create_tiny_model

GRID = FeatureMap.from_unpadded(torch.zeros(1, 1, 4, 4))
TOP_LEFT = Targets.from_labels(
    {"class_labels": torch.tensor([[1]]), "boxes": torch.tensor([[[0.25, 0.25, 0.5, 0.5]]])}, 2
)
PERFECT = torch.tensor([[30.0, 30, -30, -30]] * 2 + [[-30.0] * 4] * 2).flatten()


def test_cell_coverage_ignores_padding():
    padded = FeatureMap(torch.zeros(1, 1, 3, 5), torch.tensor([[4.0, 2.0]]))
    # Columns 0.5 to 2.5 of 4, and rows 1.5 to past the end of 2.
    by_row, by_column = compute_cell_coverage(padded, torch.tensor([[[0.375, 1.0, 0.5, 0.5]]]))
    assert (by_row.flatten().tolist(), by_column.flatten().tolist()) == ([0, 0.5, 0], [0.5, 1, 0.5, 0, 0])


def test_class_map_loss_of_perfect_and_zero_logits():
    perfect = torch.stack([torch.full((16,), -30.0), PERFECT])[None]
    assert compute_class_map_loss(GRID, perfect, TOP_LEFT).item() == pytest.approx(0, abs=1e-3)
    # Each term is log 2. Class 0 is absent from all cells and class 1 from 3/4; rows, columns and core weigh 1/2.
    expected = (20 * (1 + 0.75) + 4 * 3 * 0.5) * math.log(2)
    assert compute_class_map_loss(GRID, torch.zeros(1, 2, 16), TOP_LEFT).item() == pytest.approx(expected)


def test_instance_map_loss_uses_only_contained_anchors():
    # The left half of the object, a box that is mostly outside it, and the first again as padding.
    boxes = torch.tensor([[[0.125, 0.25, 0.25, 0.5], [0.5, 0.25, 0.5, 0.5], [0.125, 0.25, 0.25, 0.5]]])
    anchors, logits = Anchors(boxes, torch.tensor([[True, True, False]])), torch.zeros(1, 3, 16)
    assert compute_instance_map_loss(GRID, logits, anchors, TOP_LEFT).item() == pytest.approx(
        0.5 * math.log(2)
    )
    logits[0, 0] = PERFECT
    assert compute_instance_map_loss(GRID, logits, anchors, TOP_LEFT).item() == pytest.approx(0, abs=1e-6)


def test_detection_loss_does_not_train_maps():
    model = create_tiny_model().train()
    labels = {"class_labels": TOP_LEFT.classes, "boxes": TOP_LEFT.boxes}
    losses = model(torch.randn(1, 3, 32, 32), proposal_boxes=TOP_LEFT.boxes, labels=labels).loss_dict
    sum(loss for name, loss in losses.items() if not name.endswith("_map")).backward()
    assert all(weight.grad is None for weight in model.model.affinity.learned.parameters())
    assert model.model.affinity.mlp[0].weight.grad.any()


@given(st.integers(0, 10_000))
def test_jittered_anchors_stay_in_image_near_objects(seed):
    torch.manual_seed(seed)
    boxes = torch.tensor([[0.1, 0.1, 0.02, 0.02], [0.9, 0.9, 0.2, 0.2]]).expand(2, 2, 4)
    labels = {"class_labels": torch.tensor([[0, -100], [-100, -100]]), "boxes": boxes}
    anchors = sample_jittered_anchors(Targets.from_labels(labels, 1), 8)
    assert anchors.valid.tolist() == [[True] * 8, [False] * 8]
    assert ((anchors.boxes > 0) & (anchors.boxes <= 1)).all()
    assert (anchors.boxes[0, :, :2] < 0.5).all()


def test_crowded_image_gets_fewer_denoising_groups():
    criterion = Criterion(create_tiny_model().config)
    initial_anchors = InitialAnchors(Anchors(TOP_LEFT.boxes, TOP_LEFT.valid), None)
    counts = [
        criterion.build_anchor_sets(initial_anchors, TOP_LEFT.repeat(count))["denoising"].valid.shape[1]
        for count in (3, 200, 600)
    ]
    assert counts == [15, 400, 600]


def test_jittered_anchors_attend_only_to_themselves():
    pair = Anchors(torch.zeros(1, 2, 4), torch.ones(1, 2).bool())
    anchor_sets = [pair, sample_jittered_anchors(TOP_LEFT, 2), pair]
    attention_mask = build_group_attention_mask(
        compute_group_indices(anchor_sets), Anchors.concatenate(anchor_sets).valid
    )[0]
    assert torch.equal(
        attention_mask.float(), torch.block_diag(*(torch.ones(count, count) for count in (2, 1, 1, 2)))
    )
