import pytest
import torch

from cascade_hqp.structures.detections import Detections, GroundTruth
from cascade_hqp.training.kernel_head.calibration import _fit_platt_scaling, find_robust_threshold


def test_recovers_scale_and_bias_of_generated_targets():
    generator = torch.Generator().manual_seed(0)
    logits = 6 * torch.rand(20_000, generator=generator) - 3
    assert _fit_platt_scaling(logits, (1.3 * logits - 1).sigmoid()) == pytest.approx((1.3, -1), abs=0.03)


def test_the_threshold_lies_well_inside_the_gap_between_right_and_wrong_boxes():
    boxes = torch.tensor([[10.0 * index, 0, 10 * index + 8, 8] for index in range(40)])
    scores = torch.tensor([0.8] * 20 + [0.2] * 20)
    found, truth = (
        Detections(boxes, scores, torch.zeros(40).long()),
        GroundTruth.from_arrays(boxes[:20], [0] * 20),
    )
    assert find_robust_threshold([found], [truth], 0.5) == pytest.approx(0.5, abs=0.02)
