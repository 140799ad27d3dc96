import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from cascade_hqp.structures.boxes import cxcywh_to_xyxy
from cascade_hqp.training.nano.mosaics import Cutout, MosaicDataset, MosaicSettings, SourceImage

SIZE = 96
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def create_source(scale=1.0, weight=1.0):
    """A red and a green rectangle, whose labels are their color channels."""
    image = Image.new("RGB", (120, 70))
    draw = ImageDraw.Draw(image)
    draw.rectangle((10, 12, 39, 35), RED)
    draw.rectangle((70, 30, 103, 59), GREEN)
    return SourceImage(
        image, np.array([[10, 12, 40, 36, 0, weight, 0], [70, 30, 104, 60, 1, weight, 0]]), scale
    )


def create_dataset(images, length=40, **options):
    settings = {key: options.pop(key) for key in list(options) if key in MosaicSettings.__annotations__}
    return MosaicDataset(
        images, length, MosaicSettings(crop_size=SIZE, color_jitter=0, **settings), **options
    )


def get_examples(dataset):
    return [dataset[index] for index in range(len(dataset))]


@pytest.mark.parametrize("scale", [0.6, 1.0, 2.0])
def test_boxes_cover_exactly_the_objects_pixels(scale):
    cutout = Cutout(Image.new("RGBA", (14, 18), (*BLUE, 255)), label=2)
    seen_labels = set()
    for example in get_examples(create_dataset([create_source(scale)], cutouts=[cutout])):
        pixels, labels = example["pixel_values"] > 200, example["labels"]
        boxes = (SIZE * cxcywh_to_xyxy(labels["boxes"])).round().long().tolist()
        for label, (left, top, right, bottom) in zip(labels["class_labels"].tolist(), boxes, strict=True):
            if label >= 0:
                inner = example["pixel_values"][:, top + 2 : bottom - 2, left + 2 : right - 2] > 200
                assert not inner.numel() or (inner[label] | inner[2]).float().mean() > 0.9
                pixels[label, max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = False
                seen_labels.add(label)
        # Only slivers under 2 pixels wide are left without a box.
        assert torch.nn.functional.avg_pool2d(pixels.float(), 3, 1).max() < 1
    assert seen_labels == {0, 1, 2}


def test_without_flips_the_red_object_stays_left_of_the_green():
    def get_orders(horizontal_flip):
        dataset = create_dataset([create_source(0.5)], mosaic_probability=0, horizontal_flip=horizontal_flip)
        return {bool(x["labels"]["boxes"][0, 0] < x["labels"]["boxes"][1, 0]) for x in get_examples(dataset)}

    assert get_orders(False) == {True}
    assert get_orders(True) == {True, False}


def test_images_are_drawn_by_their_probabilities_and_keep_their_weights():
    images = [create_source(0.5, weight) for weight in (1.0, 0.5, 0.25)]
    dataset = create_dataset(images, 200, mosaic_probability=0, probabilities=np.array([0.25, 0.75, 0]))

    weights = [float(example["labels"]["weight"][0]) for example in get_examples(dataset)]

    assert set(weights) == {1.0, 0.5}
    assert weights.count(0.5) / 200 == pytest.approx(0.75, abs=0.08)


def test_an_example_depends_only_on_its_index_and_the_seed():
    first, second, reseeded = (create_dataset([create_source()], seed=seed) for seed in (1, 1, 2))
    first[3]

    assert torch.equal(first[7]["pixel_values"], second[7]["pixel_values"])
    assert not torch.equal(first[7]["pixel_values"], reseeded[7]["pixel_values"])
