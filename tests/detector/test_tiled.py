import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from cascade_hqp import Detections, Detector, InputError, TiledDetector
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.structures.boxes import scale_boxes, to_box_tensor


class BlobDetector(Detector):
    """Finds each white region, or what is visible of it, that is at least 3% of the image wide."""

    def __init__(self):
        self.class_names, self.batches = ["blob"], []

    def detect(self, images, proposals):
        self.batches.append(len(images))
        return [self._detect_blobs(loaded_image) for loaded_image in images]

    def _detect_blobs(self, loaded_image):
        image = loaded_image.image
        regions = ndimage.find_objects(ndimage.label(np.asarray(image)[..., 0] > 127)[0])
        boxes = to_box_tensor([[x.start, y.start, x.stop, y.stop] for y, x in regions])
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).amax(1) >= 0.03 * max(image.size)]
        boxes = scale_boxes(boxes, loaded_image.width / image.width, loaded_image.height / image.height)
        return Detections(boxes, torch.ones(len(boxes)), torch.zeros(len(boxes), dtype=torch.long))


def create_blob_image(seed, size=(900, 600)):
    """Return an image with one large box and many of every smaller size, none touching another."""
    rng, image, boxes = random.Random(seed), Image.new("RGB", size), []
    for box_size in [350, *(round(rng.uniform(2, 11) ** 2) + 2 for _ in range(120))]:
        left, top = rng.randint(0, size[0] - box_size), rng.randint(0, size[1] - box_size)
        if not image.crop((left - 2, top - 2, left + box_size + 2, top + box_size + 2)).getbbox():
            boxes.append([left, top, left + box_size, top + box_size])
            image.paste("white", boxes[-1])
    return image, sorted(boxes)


@pytest.mark.parametrize("seed", range(4))
def test_each_object_yields_one_complete_box(seed):
    image, boxes = create_blob_image(seed)
    detector = BlobDetector()

    (detections,) = TiledDetector(detector, tile_size=128)(image)

    assert sorted(detections.boxes_xyxy.tolist()) == boxes
    assert max(detector.batches) <= 4
    assert len(detector(image)[0]) < len(boxes)


def test_downscaled_image_uses_original_coordinates():
    image = Image.new("RGB", (400, 300))
    image.paste("white", (200, 100, 208, 108))

    (detections,) = TiledDetector(BlobDetector(), tile_size=256)(LoadedImage(image, 800, 600))

    assert detections.boxes_xyxy.tolist() == [pytest.approx([400, 200, 416, 216], abs=2)]


def test_image_within_one_tile_is_not_tiled():
    image, detector = create_blob_image(0, (500, 400))[0], BlobDetector()
    torch.testing.assert_close(vars(TiledDetector(detector)(image)[0]), vars(detector(image)[0]))


def test_rejects_small_tile_size_and_too_many_tiles():
    detector = BlobDetector()
    with pytest.raises(InputError, match="at least 32"):
        TiledDetector(detector, tile_size=0)
    with pytest.raises(InputError, match="Choose larger tiles"):
        TiledDetector(detector, tile_size=32)(Image.new("RGB", (2000, 2000)))
    assert not detector.batches
