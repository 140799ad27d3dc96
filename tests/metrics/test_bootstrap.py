import numpy as np
import pytest

from cascade_hqp.metrics.bootstrap import compute_interval, compute_weighted_ap, sample_image_weights
from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.structures.box_arrays import DetectionArrays, GroundTruthArrays


def generate_image(rng):
    count = rng.integers(5)
    corners = rng.uniform(0, 100, (count, 2))
    boxes = np.hstack([corners, corners + 30])
    labels = rng.integers(3, size=count)
    ground_truth = GroundTruthArrays(
        boxes, labels, rng.random(count) < 0.1, rng.random(count) < 0.1, np.full(count, 900)
    )
    sources = rng.integers(count, size=6) if count else np.zeros(0, dtype=int)
    jittered = boxes[sources] + rng.uniform(-6, 6, (len(sources), 4))
    return DetectionArrays(jittered, rng.random(len(sources)), labels[sources]), ground_truth


@pytest.mark.parametrize("seed", range(3))
def test_weighted_ap_equals_ap_of_resampled_images(seed):
    rng = np.random.default_rng(seed)
    detections, ground_truths = zip(*(generate_image(rng) for _ in range(8)), strict=True)
    weights = np.column_stack([np.ones(8), sample_image_weights(8, seed)[:, :5]])

    aps = compute_weighted_ap(FlattenedResults.from_images(detections, ground_truths), 4, 100, weights)

    for ap, counts in zip(aps, weights.T.astype(int), strict=True):
        rows = np.repeat(np.arange(8), counts)
        expected = score_detections(
            [detections[i] for i in rows], [ground_truths[i] for i in rows], list("abcd")
        )
        assert len(rows) == 8
        assert ap == pytest.approx(expected["ap"], abs=1e-12)


def test_interval_contains_central_95_percent():
    assert compute_interval(np.append(np.arange(1001), np.nan)) == pytest.approx((25, 975))


def test_area_range_selects_objects_by_size():
    boxes = np.array([[0.0, 0, 10, 10], [100, 100, 300, 300]])
    flags = np.zeros(2, dtype=bool)
    ground_truth = GroundTruthArrays(boxes, np.zeros(2, dtype=int), flags, flags, np.array([100, 40_000]))
    detections = DetectionArrays(boxes[:1], np.ones(1), np.zeros(1, dtype=int))
    results = FlattenedResults.from_images([detections], [ground_truth])

    assert compute_weighted_ap(results, 1, 100, np.ones((1, 1)), (0, 32**2)) == pytest.approx([1])
    assert compute_weighted_ap(results, 1, 100, np.ones((1, 1)), (96**2, 1e10)) == pytest.approx([0])
