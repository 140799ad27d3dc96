import pytest
import torch

from cascade_hqp.structures.views import View, compute_edge_margins


def test_flipped_window_converts_boxes_both_ways():
    view = View((100, 50, 300, 150), (64, 64), horizontal_flip=True)
    normalized_boxes, pixels = torch.tensor([[0.1, 0.2, 0.3, 0.6]]), torch.tensor([[240.0, 70, 280, 110]])

    torch.testing.assert_close(view.denormalize_boxes(normalized_boxes), pixels)
    torch.testing.assert_close(view.normalize_boxes(pixels), normalized_boxes)


def test_visible_fraction_is_by_area():
    boxes = torch.tensor([[10.0, 10, 20, 20], [90, 90, 110, 110], [200, 0, 210, 10], [5, 5, 5, 5]])
    assert View((0, 0, 100, 100), (64, 64)).compute_visible_fraction(boxes).tolist() == [1, 0.25, 0, 0]


def test_edge_margins_ignore_image_border():
    boxes = torch.tensor([[0.0, 0, 20, 40], [80, 10, 110, 20]])

    margins = compute_edge_margins(boxes, torch.tensor([[0, 0, 100, 50], [0, 0, 200, 200]]), (200, 200))

    assert margins.tolist() == [pytest.approx([0.2, -0.1]), [torch.inf, torch.inf]]
