import numpy as np
import pytest
import torch
from PIL import Image

from cascade_hqp import drawing
from cascade_hqp.drawing import draw_detections
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.structures.detections import Detections
from cascade_hqp.structures.masks import Masks

WHITE = [(255, 255, 255)]


def create_detections(label):
    return Detections(torch.tensor([[40.0, 40, 120, 120]]), torch.tensor([0.5]), torch.tensor([label]))


@pytest.mark.parametrize("names", [["猫", "狗"], ["a" * 60 + " left", "a" * 60 + " right"]])
def test_labels_differ_without_class_colors(names):
    blank = Image.new("RGB", (500, 160))

    first, second = (
        draw_detections(blank, create_detections(label), names, colors=WHITE) for label in range(2)
    )

    assert first.tobytes() != second.tobytes()


def test_unrenderable_name_is_drawn_as_label_index(monkeypatch, caplog):
    monkeypatch.setattr(drawing, "_SYSTEM_FONTS", ())
    blank = Image.new("RGB", (200, 160))

    drawn = draw_detections(blank, create_detections(1), ["", "Öl 瓶"])

    assert drawn.tobytes() == draw_detections(blank, create_detections(1), ["", "#1 Öl"]).tobytes()
    assert [record.args for record in caplog.records] == [("Öl 瓶", "#1 Öl")]


def test_mask_is_scaled_to_reduced_image():
    masks = Masks.from_crops((200, 160), [(np.ones((20, 40), bool), (60, 80))])
    image = LoadedImage(Image.new("RGB", (100, 80)), 200, 160)

    plain, masked = (
        draw_detections(image, create_detections(0), ["a"], masks=optional_masks)
        for optional_masks in (None, masks)
    )

    assert Image.fromarray(np.not_equal(plain, masked).any(axis=2)).getbbox() == (30, 40, 50, 50)
