import pytest

from cascade_hqp import CascadeHqpImageProcessor
from cascade_hqp.structures.detections import GroundTruth
from cascade_hqp.training.label_statistics import (
    apply_scale_factor,
    estimate_scale_factor,
    find_overlapping_classes,
)


def create_squares(side, count=4):
    return GroundTruth.from_arrays([[0, 0, side, side]] * count, [0] * count)


@pytest.mark.parametrize(
    ("image_size", "ground_truth", "size", "zoom"),
    [
        (3920, create_squares(400), 392, 1),
        (3920, create_squares(220), 510, 1),  # 22 px should become 28.
        (3920, create_squares(44), 392, 4),
        (392, create_squares(2), 392, 2.5),  # Limited by the maximum magnification.
        (3920, create_squares(400, 640), 392, 4),  # 40 objects per tile.
    ],
)
def test_scale_factor_depends_on_object_size_and_count(image_size, ground_truth, size, zoom):
    processor = CascadeHqpImageProcessor()
    processor = apply_scale_factor(
        processor,
        estimate_scale_factor(
            processor, [ground_truth, create_squares(1, 0)], [(image_size, image_size)] * 2
        ),
    )
    assert (processor.size["height"], processor.zoom) == (size, zoom)


def test_finds_only_frequently_overlapping_classes():
    person, vest, helmet = [0, 0, 10, 20], [0, 5, 10, 18], [3, 0, 7, 4]
    worker = GroundTruth.from_arrays([person, vest, helmet], [0, 2, 1])
    mislabelled = GroundTruth.from_arrays([helmet, helmet], [1, 0])
    assert find_overlapping_classes([worker] * 30 + [mislabelled]) == [[0, 2]]
