import math

import pytest
import torch
from torchvision import ops

from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.model.nano.loss import assign_anchors, compute_losses
from cascade_hqp.model.nano.network import STRIDES, DensePredictions, create_anchors

WIDTH, HEIGHT = 96, 64
GRID_SHAPES = [(HEIGHT // stride, WIDTH // stride) for stride in STRIDES]
CENTERS, ANCHOR_STRIDES = create_anchors(GRID_SHAPES, torch.device("cpu"))
ANCHOR_COUNT = len(ANCHOR_STRIDES)


def create_predictions(logits, boxes_xyxy):
    return DensePredictions(logits[None], boxes_xyxy[None], [torch.empty(1, 0, *x) for x in GRID_SHAPES])


def create_targets(classes, *, ignored=False, weight=1.0):
    classes = torch.tensor([classes])
    is_ignored = torch.full(classes.shape, ignored)
    return Targets(classes, torch.empty(0), ~is_ignored, is_ignored, torch.full(classes.shape, weight))


def assign_with_loops(logits, boxes_xyxy, classes, target_boxes):
    """Task-aligned assignment for one object at a time, over all anchors."""
    choices = []
    for label, box in zip(classes, target_boxes, strict=True):
        center, half_size = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]).clamp(min=16) / 2
        ranked = []
        for index, (anchor, stride) in enumerate(zip(CENTERS.T, ANCHOR_STRIDES, strict=True)):
            is_near = ((anchor // stride - center // stride).abs() <= 2).all()
            if is_near and ((anchor - center).abs() < half_size).all():
                iou = float(ops.box_iou(boxes_xyxy[index, None], box[None]))
                ranked.append((math.sqrt(logits[index, label].sigmoid()) * iou**6, iou, index))
        choices.append(sorted(ranked, reverse=True)[:10])
    scores = torch.zeros(len(classes), ANCHOR_COUNT)
    for row, chosen in enumerate(choices):
        others = [x for other in choices for x in other]
        kept = [x for x in chosen if all(x[1] >= y[1] for y in others if y[2] == x[2])]
        for alignment, _, index in kept:
            scores[row, index] = alignment / max(x[0] for x in kept) * max(x[1] for x in kept)
    return scores


@pytest.mark.parametrize("seed", range(5))
def test_assignment_equals_a_plain_loop(seed):
    torch.manual_seed(seed)
    logits = torch.randn(ANCHOR_COUNT, 2)
    distances = 4 + 20 * torch.rand(ANCHOR_COUNT, 4)
    boxes_xyxy = torch.cat([CENTERS.T - distances[:, :2], CENTERS.T + distances[:, 2:]], dim=1)
    corners = torch.rand(4, 2) * torch.tensor([50, 20])
    target_boxes, classes = torch.cat([corners, corners + 5 + 38 * torch.rand(4, 2)], dim=1), [0, 1, 1, 0]

    assignment = assign_anchors(
        create_predictions(logits, boxes_xyxy), create_targets(classes), target_boxes[None]
    )

    actual = torch.zeros(4, ANCHOR_COUNT).scatter_add(
        1, assignment.anchor_indices[0], assignment.target_scores[0]
    )
    torch.testing.assert_close(actual, assign_with_loops(logits, boxes_xyxy, classes, target_boxes))


def test_losses_equal_a_hand_calculation():
    # Every anchor predicts the left half of the object, with probability 0.5.
    predictions = create_predictions(
        torch.zeros(ANCHOR_COUNT, 1), torch.tensor([0.0, 0, 32, 64]).expand(ANCHOR_COUNT, 4)
    )

    class_loss, giou_loss = compute_losses(
        predictions, create_targets([0]), torch.tensor([[[0.0, 0, 64, 64]]])
    )

    # Ten positives have a target of IoU = 0.5 each. At probability 0.5, any target costs log 2.
    assert float(class_loss) == pytest.approx(ANCHOR_COUNT * math.log(2) / 5)
    assert float(giou_loss) == pytest.approx(0.5)


def test_ignore_regions_and_masked_classes_get_no_gradient():
    logits = torch.zeros(ANCHOR_COUNT, 2, requires_grad=True)
    predictions = create_predictions(logits, torch.zeros(ANCHOR_COUNT, 4))
    region = torch.tensor([[[0.0, 0, 32, 64]]])

    class_loss, _ = compute_losses(
        predictions, create_targets([0], ignored=True), region, torch.tensor([[1, 0]])
    )
    class_loss.backward()

    assert torch.equal(logits.grad[:, 0] != 0, CENTERS[0] > 32)
    assert not logits.grad[:, 1].any()
