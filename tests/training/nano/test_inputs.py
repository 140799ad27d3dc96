"""The nano model's input size, source images, cut-outs and pseudo-labels."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.model.nano.processor import create_nano_processor
from cascade_hqp.structures.detections import GroundTruth
from cascade_hqp.training.nano import cutouts, unlabelled
from cascade_hqp.training.nano.input_size import choose_input_size
from cascade_hqp.training.nano.mosaics import SourceImage
from cascade_hqp.training.nano.sources import AnnotatedImage, SourceImages
from tests.support.scenes import SQUARES, ColorDetector, save_scene
from tests.support.videos import write_video


@pytest.mark.parametrize(
    ("long_side", "object_size", "expected"),
    [
        (1000, 200, (256, 1.0)),
        (1000, 60, (416, 1.0)),  # 24 pixels need 400.
        (1000, 15, (896, 1.0)),  # 13 pixels do not justify tiles.
        (4000, 32, (896, 3.3)),  # 24 pixels need 3,000.
        (4000, 8, (896, 4.5)),  # Tiles stop at the original resolution.
        (200, 4, (320, 1.0)),  # Magnification stops at 1.5.
    ],
)
def test_input_size_follows_the_object_size(long_side, object_size, expected):
    boxes = torch.tensor([[0.0, 0, object_size, object_size]])
    unset = torch.zeros(1, dtype=torch.bool)
    ground_truth = GroundTruth(boxes, torch.zeros(1).long(), unset, unset, torch.ones(1))

    assert choose_input_size([ground_truth], [(long_side, long_side // 2)]) == expected


@pytest.mark.parametrize(("zoom", "expected_size"), [(1.0, 10), (2.0, 20)])
def test_source_images_show_objects_at_the_processors_scale(zoom, expected_size):
    annotated = AnnotatedImage(Image.new("RGB", (640, 640)), np.array([[100.0, 200, 200, 300, 0, 1, 0]]))

    (source,) = SourceImages([annotated], create_nano_processor(64, zoom))

    assert source.objects[0, :4] * source.scale == pytest.approx(np.array([1, 2, 2, 3]) * expected_size)


def test_cutouts_are_whole_objects_without_others_inside(monkeypatch):
    image = Image.new("RGB", (100, 100), "white")
    image.paste("red", (10, 10, 30, 50))
    mask = np.asarray(image)[..., 1] == 0
    mask[10:14, 10:14] = False
    monkeypatch.setattr(cutouts, "segment_boxes", lambda _, boxes, *__: [mask] * len(boxes))
    boxes = {
        "whole": (10, 10, 30, 50),
        "outer": (5, 5, 95, 95),
        "cut": (80, 0, 99, 20),
        "empty": (60, 70, 80, 90),
    }
    objects = np.array([[*box, label, 1, 0] for label, box in enumerate(boxes.values())], float)

    (cutout,) = cutouts.create_cutouts([SourceImage(image, objects, scale=0.5)], None, "cpu")

    assert (cutout.label, cutout.image.size) == (0, (10, 20))
    assert cutout.image.getpixel((5, 10)) == (255, 0, 0, 255)
    assert cutout.image.getpixel((0, 0))[3] == 0


def test_pseudo_labels_are_matched_by_name_weighted_by_score_and_reused():
    teacher = ColorDetector()
    teacher.score_threshold = 0.6
    images = [save_scene(Path("scene.png"), "red", "lime", "blue")]

    (first,) = unlabelled.generate_pseudo_labels(teacher, images, ["lime", "red"], Path("labels"))
    teacher.detect = None
    (resumed,) = unlabelled.generate_pseudo_labels(teacher, images, ["lime", "red"], Path("labels"))

    # Scores of 1.5 and 1 times the threshold: the weights are 1 and (1 - 0.5) / 0.8.
    expected = [[*SQUARES["red"], 1, 1, 0], [*SQUARES["lime"], 0, 0.625, 0]]
    np.testing.assert_allclose(first.objects, expected, atol=1e-5)
    np.testing.assert_array_equal(resumed.objects, first.objects)


def test_rejects_a_teacher_that_lacks_a_class():
    with pytest.raises(InputError, match="lacks these classes of the data: purple"):
        unlabelled.match_teacher_classes(ColorDetector(), ["red", "purple"])


@pytest.mark.parametrize(("limit", "expected_frames"), [(100, range(0, 30, 3)), (4, range(0, 30, 12))])
def test_video_frames_are_sampled_evenly_within_the_limit(monkeypatch, limit, expected_frames):
    monkeypatch.setattr(unlabelled, "MAX_UNLABELLED_IMAGES", limit)
    video = write_video("clip.mp4", [Image.new("RGB", (32, 32), (8 * index,) * 3) for index in range(30)])

    paths = unlabelled.collect_unlabelled_images([video], Path("frames"))

    assert [round(Image.open(path).getpixel((9, 9))[0] / 8) for path in paths] == list(expected_frames)
    assert set(Path("frames").rglob("*.jpg")) == set(paths)
