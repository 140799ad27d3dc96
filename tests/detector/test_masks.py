import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from cascade_hqp import ProposalSettings
from cascade_hqp.detector.masks import compute_mask_regions, group_regions_into_windows, segment_boxes
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.proposals.sam.decoder import MaskDecoder
from tests.support.tiny import create_noise_image, create_tiny_sam


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sam")
    create_tiny_sam(512).save_pretrained(directory)
    return ProposalSettings(model=str(directory), precision="float32")


@pytest.fixture
def _mock_sam_masks(monkeypatch):
    """Make the third of SAM's masks the prompt itself, by its distance to the nearest edge, and the rest its parts."""

    def compute_logits(_, decoded):
        centers, boxes = 4 * torch.arange(128) + 2, decoded.boxes
        x, y = (torch.minimum(centers - boxes[:, [i]], boxes[:, [i + 2]] - centers) for i in (0, 1))
        whole = torch.minimum(x[:, None], y[:, :, None])
        part = whole - whole.amax((1, 2), keepdim=True) / 2
        return torch.stack([part, part, whole, part], dim=1)

    def decode_boxes(_, boxes):
        return SimpleNamespace(boxes=boxes, predicted_iou=torch.tensor([[1, 1, 0.8, 1]]))

    monkeypatch.setattr(MaskDecoder, "decode_boxes", decode_boxes)
    monkeypatch.setattr(MaskDecoder, "compute_mask_logits", compute_logits)


@pytest.mark.usefixtures("_mock_sam_masks")
def test_masks_match_boxes_in_large_image_with_little_memory(settings):
    # On the whole image, a mask's cell is 31 pixels wide, and the last two boxes would be lost.
    boxes = torch.tensor([[500.0, 250, 3500, 2750], [3700, 100, 3720, 124], [40, 2900, 64, 2920]])

    masks = segment_boxes(LoadedImage(create_noise_image(400, 300), 4000, 3000), boxes, settings)

    mask_boxes = torch.cat([ops.masks_to_boxes(torch.from_numpy(mask)[None]) for mask in masks])
    torch.testing.assert_close(mask_boxes + torch.tensor([0, 0, 1, 1]), boxes, atol=1, rtol=0)
    assert len(pickle.dumps(masks)) < 20_000


def test_edge_and_zero_area_boxes_get_masks(settings):
    masks = segment_boxes(
        create_noise_image(30, 20), torch.tensor([[30.0, 20, 30, 20], [-9, -9, 99, 99]]), settings
    )
    assert masks.windows == ((29, 19, 30, 20), (0, 0, 30, 20))
    assert np.shape(masks[1]) == (20, 30)


def test_empty_boxes_do_not_load_sam():
    assert not len(
        segment_boxes(create_noise_image(9, 9), torch.empty(0, 4), ProposalSettings(model="missing"))
    )


@given(st.integers(1, 6000), st.integers(1, 6000), st.integers(0, 1000))
def test_each_region_is_contained_in_exactly_one_window(width, height, seed):
    random_values = torch.rand(20, 4, generator=torch.Generator().manual_seed(seed))
    boxes = torch.cat(
        [random_values[:, :2], random_values[:, :2] + random_values[:, 2:] ** 6], 1
    ) * torch.tensor([width, height] * 2)
    regions = compute_mask_regions(boxes, (width, height))

    window_groups = list(group_regions_into_windows(regions, (width, height)))

    assert sorted(torch.cat([indices for _, indices in window_groups]).tolist()) == list(range(20))
    for (left, top, right, bottom), indices in window_groups:
        for x0, y0, x1, y1 in regions[indices].tolist():
            assert 0 <= left <= x0 < x1 <= right <= width
            assert 0 <= top <= y0 < y1 <= bottom <= height
            assert max(right - left, bottom - top) <= max(22 * max(x1 - x0, y1 - y0), 342)
