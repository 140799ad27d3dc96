"""Tiling, and the merging of boxes across tiles and classes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cascade_hqp import CascadeHqpImageProcessor, Detections, Detector
from cascade_hqp.model.network.backbone import extract_features
from cascade_hqp.processing import postprocessing
from cascade_hqp.structures.tiling import build_tile_pyramid
from tests.support.tiny import create_tiny_model


@given(st.integers(200, 9000), st.integers(200, 9000), st.floats(1, 20), st.integers(0, 10_000))
def test_every_box_is_assigned_to_a_tile(width, height, zoom, seed):
    generator, size = torch.Generator().manual_seed(seed), torch.tensor([width, height])
    box_sizes = size * torch.rand(200, 1, generator=generator) ** 3
    corners = (size - box_sizes) * torch.rand(200, 2, generator=generator)
    boxes = torch.cat([corners, corners + box_sizes], dim=1)
    assert (
        torch.stack([tile.is_assigned(boxes) for tile in build_tile_pyramid((width, height), zoom)])
        .any(0)
        .all()
    )


def create_identity_detector(zoom):
    """Return a detector that outputs its proposals, all with the same score."""
    processor = CascadeHqpImageProcessor(size={"height": 32, "width": 32}, zoom=zoom, nesting_penalty=0.0)
    return Detector(create_tiny_model(["thing"], trained=False), processor, dtype=torch.float32)


def test_tiles_yield_each_object_once_and_complete():
    corners = torch.cartesian_prod(torch.arange(20.0), torch.arange(20.0)) * 20 + 3
    boxes = torch.cat([torch.cat([corners, corners + 11], dim=1), torch.tensor([[30.0, 40, 370, 300]])])
    detector, image = create_identity_detector(zoom=4), Image.new("RGB", (400, 400))
    (detections,) = detector(image, [boxes])
    assert len(detections) == 401
    assert torch.cdist(boxes, detections.boxes_xyxy, p=1).amin(1).max() < 0.01

    processor = detector.image_processor
    (result,) = processor.post_process_object_detection(
        detector.model(**processor(image, proposals=[boxes])), 0, [(400, 400)]
    )
    assert torch.cdist(result["boxes"], boxes, p=1).amin(1).max() < 0.01
    assert len(result["boxes"]) == 401


@pytest.mark.parametrize(
    ("size", "expected"), [((1000, 1000), (392, 392)), ((1600, 900), (518, 294)), ((8, 800), (98, 1568))]
)
def test_input_size_keeps_aspect_ratio_in_whole_patches(size, expected):
    processor = CascadeHqpImageProcessor(keep_aspect_ratio=True, size_divisor=14)
    assert processor.create_view((0, 0, *size)).size == expected


def test_backbone_sees_pixels_past_last_whole_patch():
    backbone, pixels = create_tiny_model().model.backbone, torch.zeros(2, 3, 35, 35)
    pixels[1, :, :, 32:] = 5
    features = extract_features(backbone, pixels, None).values
    assert (features[0] - features[1])[..., -1].abs().max() > 0.1


@pytest.mark.parametrize(
    ("overlapping", "expected"),
    [(None, [0.9, 0.8, 0.7]), ([], [0.9, 0.7, 0.1 * (0.98 + 0.01 * 0.8)]), ([[0, 1]], [0.9, 0.8, 0.7])],
)
def test_conflicting_class_is_penalized_unless_overlapping(overlapping, expected):
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 4, 4]])
    detections = Detections(boxes, torch.tensor([0.9, 0.8, 0.7]), torch.tensor([0, 1, 2]))
    assert postprocessing.suppress_duplicates(
        detections, 0.5, 0.4, overlapping
    ).scores.tolist() == pytest.approx(expected)


def test_any_positive_threshold_removes_conflicting_class():
    detections = Detections(
        torch.tensor([[0.0, 0, 9, 9]] * 2), torch.tensor([0.9, 0.09]), torch.tensor([0, 1])
    )
    processor = CascadeHqpImageProcessor(overlapping_classes=[])
    assert [len(processor.filter_by_score(detections, threshold)) for threshold in (0.01, 0)] == [1, 2]


def test_block_size_does_not_change_results(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(50, 2, 2, generator=generator).sort(1).values.flatten(1)
    detections = Detections(boxes, torch.linspace(1, 0.1, 50), torch.arange(50) % 3)
    expected = postprocessing.suppress_duplicates(detections, 0.9, 0.4, [])
    monkeypatch.setattr(postprocessing, "_BLOCK_SIZE", 7)
    torch.testing.assert_close(
        vars(postprocessing.suppress_duplicates(detections, 0.9, 0.4, [])), vars(expected)
    )
