"""The paper's equations against hand-calculated values."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from cascade_hqp import CascadeHqpConfig
from cascade_hqp.model.loss.criterion import Criterion
from cascade_hqp.model.loss.denoising import (
    add_box_noise,
    build_group_attention_mask,
    compute_cascade_weights,
    compute_layer_threshold,
)
from cascade_hqp.model.loss.detection import (
    compute_class_loss,
    compute_denoising_loss,
    compute_matched_losses,
)
from cascade_hqp.model.loss.matching import compute_class_cost, match_queries
from cascade_hqp.model.loss.targets import Targets
from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.pooling import pool_roi_align, pool_roi_max, pool_roi_mean
from cascade_hqp.model.network.proposal_head import DenseBoxes, InitialAnchors
from cascade_hqp.model.network.queries import Anchors, QueryPredictions
from cascade_hqp.model.presets import PRESETS
from cascade_hqp.structures.boxes import compute_iou_and_giou, cxcywh_to_xyxy, xyxy_to_cxcywh
from tests.support.tiny import create_tiny_model

PAPER = CascadeHqpConfig(**PRESETS["paper"].config)
SEEDS = st.integers(0, 10_000)


def create_random_boxes(seed, *shape):
    corners = torch.rand(*shape, 2, 2, generator=torch.Generator().manual_seed(seed))
    return corners.sort(-2).values.flatten(-2)


def create_single_target(*box):
    return Targets.from_labels({"class_labels": torch.tensor([[0]]), "boxes": torch.tensor([[box]])}, 1)


def test_eq_2_position_supervised_loss():
    logits, quality = torch.tensor([0.5, 0.7, 0.2]).logit(), torch.tensor([0.8, 0.7, 0.0])
    loss = compute_class_loss(PAPER, logits, quality, torch.tensor([True, True, False]))
    # 0.25 * 0.3^2 * ln 2;  nothing when the score is its target;  0.75 * 0.2^2 * -ln 0.8.
    assert loss.tolist() == pytest.approx([0.0155958, 0, 0.0066943], abs=1e-6)


def test_eq_2_with_hard_targets_equals_focal_loss():
    logits, positive = torch.linspace(-4, 4, 10), torch.arange(10) % 2 == 0
    expected = ops.sigmoid_focal_loss(logits, positive.float())
    torch.testing.assert_close(compute_class_loss(PAPER, logits, positive.float(), positive), expected)


def test_eq_3_position_modulated_cost():
    # GIoU -0.5 scales 0.8 by sqrt(0.25) to 0.4: 0.25 * 0.6^2 * -ln 0.4 - 0.75 * 0.4^2 * -ln 0.6.
    assert compute_class_cost(PAPER, torch.tensor(0.8), torch.tensor(-0.5)) == pytest.approx(
        0.0211671, abs=1e-6
    )
    # Unscaled: 0.25 * 0.2^2 * -ln 0.8 - 0.75 * 0.8^2 * -ln 0.2.
    unweighted = CascadeHqpConfig(stable_matching=False)
    assert compute_class_cost(unweighted, torch.tensor(0.8), torch.tensor(-0.5)) == pytest.approx(
        -0.7702988, abs=1e-6
    )


def test_eq_7_thresholds_increase_linearly():
    assert [compute_layer_threshold(PAPER, layer) for layer in range(6)] == pytest.approx(
        [0.3, 0.42, 0.54, 0.66, 0.78, 0.9]
    )


def test_eq_8_and_9_weights_decrease_with_depth():
    box, target_box = (
        torch.tensor([0.5, 0.5, 0.2, 0.4], requires_grad=True),
        torch.tensor([0.5, 0.5, 0.4, 0.4]),
    )
    first, last = (compute_cascade_weights(PAPER, layer, box, target_box) for layer in (0, 5))
    # IoU 0.5 is 2 temperatures above 0.3, and 4 below 0.9.
    assert [first, last] == pytest.approx([0.880797, 0.017986], abs=1e-5)
    assert not first.requires_grad


def test_eq_10_weight_scales_head_input_only():
    features, targets = (
        FeatureMap.from_unpadded(torch.randn(1, 16, 4, 4)),
        create_single_target(0.5, 0.5, 0.4, 0.4),
    )
    initial_anchors = InitialAnchors(
        Anchors(torch.tensor([[[0.3, 0.3, 0.2, 0.2]]]), torch.tensor([[True]])), None
    )
    inputs = {}
    for denoising in ("uniform", "cascade"):
        model = create_tiny_model(
            denoising=denoising, denoising_groups=1, denoising_box_noise=0, practice_anchors=0, trained=False
        ).model
        head_inputs = []
        inputs[denoising] = head_inputs
        model.class_head.register_forward_pre_hook(
            lambda _, args, head_inputs=head_inputs: head_inputs.append(args[0][0])
        )
        model.decode_anchors(features, Criterion(model.config).build_anchor_sets(initial_anchors, targets))
    # Untrained box heads keep the noiseless box, so its IoU is 1: 7 and 1 temperatures above 0.3 and 0.9.
    for unweighted, weighted, weight in zip(
        inputs["uniform"], inputs["cascade"], (0.999089, 0.731059), strict=True
    ):
        torch.testing.assert_close(weighted, unweighted * torch.tensor([[1], [weight]]), atol=1e-4, rtol=0)


def test_eq_11_loss_weights():
    half = torch.tensor([[[[0.5, 0.5, 0.2, 0.4]]]])
    predictions = QueryPredictions(torch.zeros(1, 1, 1, 1), half, half, torch.tensor([[True]]))
    losses = compute_matched_losses(PAPER, predictions, create_single_target(0.5, 0.5, 0.4, 0.4))
    # The image's best IoU is scaled to a target of 1. L1 is 0.2 and GIoU is 0.5.
    expected = {"class": 6 * 0.25 * 0.5**2 * math.log(2), "bbox": 5 * 0.2, "giou": 2 * 0.5}
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(expected)


def test_eq_11_denoising_loss_is_mean_over_groups():
    # Two groups: one query is its object, and the other is half as wide, with an L1 of 0.2 and a GIoU of 0.5.
    boxes = torch.tensor([[[[0.5, 0.5, 0.4, 0.4], [0.5, 0.5, 0.2, 0.4]]]])
    predictions = QueryPredictions(torch.zeros(1, 1, 2, 1), boxes, boxes, torch.tensor([[True, True]]))
    classes = 0.25 * ((1 - 0.5) ** 2 + (0.25 - 0.5) ** 2) * math.log(2)  # Targets are the squared IoUs.
    loss = compute_denoising_loss(PAPER, predictions, create_single_target(0.5, 0.5, 0.4, 0.4))
    assert loss.item() == pytest.approx((1 * classes + 5 * 0.2 + 2 * 0.5) / 2)


def test_iou_aware_loss_targets_squared_iou():
    boxes = torch.tensor([[[[0.5, 0.5, 0.2, 0.4], [0.1, 0.1, 0.1, 0.1]]]])
    predictions = QueryPredictions(
        torch.full((1, 1, 2, 1), 0.2).logit(), boxes, boxes, torch.tensor([[True, True]])
    )
    losses = compute_matched_losses(CascadeHqpConfig(), predictions, create_single_target(0.5, 0.5, 0.4, 0.4))
    positive, negative = -0.25 * math.log(0.2) - 0.75 * math.log(0.8), -(0.2**2) * math.log(0.8)
    expected = {"class": 2 * (positive + negative), "bbox": 5 * 0.2 * 0.25, "giou": 2 * 0.5 * 0.25}
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(expected, rel=1e-5)


def test_matching_skips_padding_and_applies_extra_match_iou():
    boxes = torch.tensor([[[0.5, 0.5, width, 0.4] for width in (0.4, 0.36, 0.3, 0.1)]])
    arguments = (
        torch.zeros(1, 4, 1),
        boxes,
        boxes,
        torch.tensor([[False, True, True, True]]),
        create_single_target(0.5, 0.5, 0.4, 0.4),
    )
    assert match_queries(PAPER, *arguments).tolist() == [[-1, 0, -1, -1]]
    assert match_queries(CascadeHqpConfig(extra_match_iou=0.5), *arguments).tolist() == [[-1, 0, 0, -1]]


def test_attention_mask_is_limited_to_valid_queries_of_group():
    attention_mask = build_group_attention_mask(
        torch.tensor([0, 0, 1, 1, 2]), torch.tensor([[True, False, True, True, True]])
    )
    rows = ["".join(map(str, row)) for row in attention_mask[0].int().tolist()]
    assert rows == ["10000", "11000", "00110", "00110", "00001"]


def test_box_noise_spans_its_range():
    torch.manual_seed(0)
    box = torch.tensor([0.5, 0.5, 0.2, 0.1])
    max_offsets = (add_box_noise(box.expand(5000, 4), 0.4) - box).abs().amax(0)
    assert max_offsets.tolist() == pytest.approx([0.04, 0.02, 0.08, 0.04], rel=0.01)


@given(SEEDS)
def test_iou_and_giou_equal_torchvision(seed):
    first, second = create_random_boxes(seed, 2, 5)
    iou, giou = compute_iou_and_giou(first[:, None], second)
    torch.testing.assert_close(
        (iou, giou), (ops.box_iou(first, second), ops.generalized_box_iou(first, second))
    )


@given(SEEDS)
def test_separable_pooling_equals_roi_align(seed):
    values = torch.randn(2, 3, 5, 7, generator=torch.Generator().manual_seed(seed))
    boxes = xyxy_to_cxcywh(create_random_boxes(seed, 2, 4)) * torch.tensor([1, 1, 1.5, 1.5])  # Some overhang.
    cells = list(cxcywh_to_xyxy(boxes) * torch.tensor([7, 5, 7, 5]))
    pooled = pool_roi_align(FeatureMap.from_unpadded(values), boxes, 3).flatten(0, 1)
    torch.testing.assert_close(
        pooled, ops.roi_align(values, cells, 3, sampling_ratio=4, aligned=True), atol=1e-4, rtol=0
    )
    means = pool_roi_mean(FeatureMap.from_unpadded(values), boxes).flatten(0, 1)
    expected = ops.roi_align(values, cells, 1, sampling_ratio=32, aligned=True).flatten(1)
    torch.testing.assert_close(means, expected, atol=1e-4, rtol=0)


def test_eq_5_takes_maximum_of_each_bin():
    features = FeatureMap.from_unpadded(torch.arange(16.0).view(1, 1, 4, 4))
    assert pool_roi_max(features, torch.tensor([[[0.5, 0.5, 1, 1]]]), 2).flatten().tolist() == [5, 7, 13, 15]


def test_top_anchors_rank_duplicates_last():
    boxes = torch.tensor([[[0.0, 0, 0.5, 0.5], [0, 0, 0.5, 0.49], [0.5, 0.5, 1, 1]]])
    top_anchors = DenseBoxes(
        torch.tensor([[[3.0, 2, -1]]]), boxes[None], torch.zeros(1, 1, 2), torch.ones(1, 2)
    ).select_top_anchors(2)
    assert top_anchors.boxes.tolist() == [[[0.25, 0.25, 0.5, 0.5], [0.75, 0.75, 0.5, 0.5]]]
