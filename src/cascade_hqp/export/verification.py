"""Whether an exported file finds what PyTorch finds."""

from collections.abc import Iterable, Iterator
from random import Random

import torch
from PIL import Image, ImageDraw, ImageFilter

from cascade_hqp.detector.base import Detector
from cascade_hqp.detector.hqp import HqpDetector
from cascade_hqp.io.images import ImageSource
from cascade_hqp.structures.boxes import compute_box_iou
from cascade_hqp.structures.detections import Detections

_COMPARED_DETECTION_COUNT = 50
VIEW_BUDGET = 12
_SCENE_SIZES = [(200, 150), (375, 500), (1200, 300), (640, 480), (40, 64), (1280, 720)]


def compute_mean_agreement(
    reference: HqpDetector, exported: Detector, images: Iterable[ImageSource]
) -> float:
    """Return the mean `compute_agreement` on the first of `images`, up to `VIEW_BUDGET` tiles in all."""
    agreements, view_count = [], 0
    for image in map(reference.load_input, images):
        agreements.append(compute_agreement(reference(image)[0], exported(image)[0]))
        view_count += len(reference.image_processor.get_views(image))
        if view_count >= VIEW_BUDGET:
            break
    return sum(agreements) / len(agreements)


def compute_agreement(first: Detections, second: Detections) -> float:
    """Return the similarity of two results for an image, from 0 to 1.

    Each of either's best detections counts by its score, with its best match of the same class in the other: their
    IoU times the ratio of their scores. So it needs no threshold, and tells apart results with only low scores too.
    """
    if not len(first) or not len(second):
        return float(len(first) == len(second))
    return min(
        _compute_matched_fraction(first[:_COMPARED_DETECTION_COUNT], second),
        _compute_matched_fraction(second[:_COMPARED_DETECTION_COUNT], first),
    )


def _compute_matched_fraction(expected: Detections, actual: Detections) -> float:
    iou = compute_box_iou(expected.boxes_xyxy[:, None], actual.boxes_xyxy)
    is_equal = (expected.boxes_xyxy[:, None] - actual.boxes_xyxy).abs().amax(2) < 0.01  # Even without area.
    ratios = expected.scores[:, None] / actual.scores
    similarity = (
        iou.maximum(is_equal)
        * torch.minimum(ratios, 1 / ratios)
        * (expected.labels[:, None] == actual.labels)
    )
    return float(similarity.amax(1) @ expected.scores / expected.scores.sum())


def generate_scenes() -> Iterator[Image.Image]:
    """Yield colored shapes on smooth backgrounds, in several sizes and proportions."""
    random = Random(0)
    for width, height in _SCENE_SIZES:
        scene = Image.frombytes("RGB", (3, 3), random.randbytes(27))
        scene = scene.resize((width, height), Image.Resampling.BICUBIC)
        draw = ImageDraw.Draw(scene)
        for draw_shape in [draw.ellipse, draw.rectangle] * 4:
            left, top = random.uniform(0, 0.8) * width, random.uniform(0, 0.8) * height
            shape_width, shape_height = (random.uniform(0.1, 0.3) * min(width, height) for _ in range(2))
            draw_shape(
                (left, top, left + shape_width, top + shape_height), tuple(random.randbytes(3)), "black"
            )
        yield scene.filter(ImageFilter.GaussianBlur(1))


def pad_to_square(image: Image.Image) -> Image.Image:
    """Pad `image` with black at the right or the bottom. A very elongated one is cropped to 2:1 first."""
    size = min(max(image.size), 2 * min(image.size))
    return image.crop((0, 0, size, size))
