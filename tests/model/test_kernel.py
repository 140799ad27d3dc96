"""Edge histograms and box voting, against hand-calculated values and reference loops."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from cascade_hqp.model.network.backbone import FeatureMap
from cascade_hqp.model.network.edges import HISTOGRAM_SIZES, compute_edge_histograms
from cascade_hqp.model.network.kernel import vote_boxes
from cascade_hqp.processing.padding import stack_padded

CENTER_BOX = torch.tensor([[[0.5, 0.5, 0.5, 0.5]]])


def compute_histograms(pixels):
    return {
        name: values[0, 0]
        for name, values in compute_edge_histograms(
            FeatureMap.from_unpadded(pixels[None]), CENTER_BOX
        ).items()
    }


def test_ramp_has_equal_gradient_in_every_cell():
    # The crop spans 57 of 76 pixels in 19 bins, so the ramp climbs 3 from one to the next.
    histograms = compute_histograms(torch.arange(76.0).expand(3, 76, 76))
    assert {name: len(values) for name, values in histograms.items()} == HISTOGRAM_SIZES
    horizontal, diagonal = 3 * math.sqrt(2), 3
    expected = {
        "lines": math.sqrt(3) * torch.tensor([horizontal, diagonal, 0, diagonal]),
        "steps": torch.tensor(
            [horizontal / 2, diagonal - horizontal / 2, 0, 0, 0, 0, 0, diagonal - horizontal / 2]
        ),
    }
    for name, strengths in expected.items():
        cells = histograms[name].view(len(strengths), -1)
        expected_cells = (strengths.sqrt() - strengths.sqrt().mean())[:, None].expand_as(cells)
        torch.testing.assert_close(cells, expected_cells, atol=0.01, rtol=0)


def test_only_signed_histogram_depends_on_polarity():
    pixels = torch.zeros(3, 40, 40)
    pixels[:, 10:30, 10:30] = 1
    light, dark = compute_histograms(pixels), compute_histograms(1 - pixels)
    torch.testing.assert_close(light["lines"], dark["lines"], atol=1e-3, rtol=0)
    torch.testing.assert_close(light["steps"].view(2, -1).flip(0).flatten(), dark["steps"], atol=1e-3, rtol=0)
    assert not torch.allclose(light["steps"], dark["steps"], atol=0.1)


def test_histograms_ignore_padding():
    pixels = torch.randn(3, 20, 30, generator=torch.Generator().manual_seed(0))
    padded = FeatureMap(stack_padded([pixels, torch.zeros(3, 50, 50)])[:1], torch.tensor([[30.0, 20.0]]))
    boxes = torch.tensor([[[0.9, 0.9, 0.2, 0.2], [0.5, 0.5, 1, 1]]])
    unpadded = compute_edge_histograms(FeatureMap.from_unpadded(pixels[None]), boxes)
    torch.testing.assert_close(compute_edge_histograms(padded, boxes), unpadded, atol=0.01, rtol=0)


@given(st.integers(0, 10_000))
def test_voting_is_weighted_mean_of_valid_overlapping_boxes(seed):
    generator = torch.Generator().manual_seed(seed)
    boxes, logits = 0.4 + 0.2 * torch.rand(9, 4, generator=generator), torch.randn(9, 3, generator=generator)
    corners = ops.box_convert(boxes, "cxcywh", "xyxy")
    iou = ops.box_iou(corners, corners[:7])
    voted = vote_boxes(logits[None], boxes[None], torch.arange(9)[None] < 7)[0]
    for query in range(7):
        odds = logits[:7, logits[query].argmax()].exp()
        weights = (iou[query] - 0.55).clamp(min=0) * odds ** (1 / 0.7)
        torch.testing.assert_close(voted[query], weights @ boxes[:7] / weights.sum())


def test_voting_keeps_zero_area_box():
    boxes = torch.tensor([[[0.2, 0.3, 0, 0], [0.5, 0.5, 1, 1]]])
    voted = vote_boxes(torch.tensor([[[-90.0], [90.0]]]), boxes, torch.ones(1, 2))
    assert voted.flatten().tolist() == pytest.approx(boxes.flatten().tolist())
