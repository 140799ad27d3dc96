import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert, box_iou

from cascade_hqp.core.errors import InputError
from cascade_hqp.metrics.recall import compute_best_ious
from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.metrics.threshold import find_best_f1_threshold
from cascade_hqp.structures.boxes import to_box_tensor
from cascade_hqp.structures.detections import Detections, GroundTruth

COCO_KEYS = ["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"]
COCO_KEYS += ["ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"]
NAMES = ["a", "b", "c", "never present"]
LEFT, RIGHT, BACKGROUND = [0, 0, 40, 40], [100, 0, 140, 40], [300, 300, 340, 340]


def create_detections(boxes, scores, labels=None):
    labels = [0] * len(scores) if labels is None else labels
    return Detections(to_box_tensor(boxes), torch.tensor(scores), torch.tensor(labels, dtype=torch.long))


def generate_random_scenes(seed, *, crowds=0.0, difficult=0.0):
    """Whole-pixel boxes and one-digit scores, so that ties and overlaps of exactly 0.5 occur."""
    rng = np.random.default_rng(seed)
    detections = []
    ground_truths = []
    for image in range(6):
        count = rng.integers(image == 0, 9)
        corners = rng.integers(0, 60, (count, 2))
        boxes = np.hstack([corners, corners + rng.choice([12, 24, 48, 120], (count, 2))])
        labels = rng.integers(0, 3, count)
        flags = {"iscrowd": rng.random(count) < crowds, "difficult": rng.random(count) < difficult}
        ground_truths.append(GroundTruth.from_arrays(boxes, labels, **flags))
        object_indices = rng.integers(0, count, 25) if count else []
        predicted_labels = np.where(
            rng.random(len(object_indices)) < 0.2,
            rng.integers(0, 4, len(object_indices)),
            labels[object_indices],
        )
        jittered_boxes = boxes[object_indices] + rng.integers(-4, 5, (len(object_indices), 4))
        detections.append(
            create_detections(
                jittered_boxes, (rng.integers(1, 10, len(object_indices)) / 10).tolist(), predicted_labels
            )
        )
    return detections, ground_truths


def evaluate_with_pycocotools(detections, ground_truths):
    def get_xywh(record):
        return box_convert(record.boxes_xyxy, "xyxy", "xywh").tolist()

    objects = [
        {"image_id": i, "bbox": box, "category_id": int(label), "iscrowd": int(crowd), "area": float(area)}
        for i, ground_truth in enumerate(ground_truths)
        for box, label, crowd, area in zip(
            get_xywh(ground_truth), ground_truth.labels, ground_truth.iscrowd, ground_truth.area, strict=True
        )
    ]
    reference = COCO()
    reference.dataset = {
        "images": [{"id": i} for i in range(len(ground_truths))],
        "categories": [{"id": i} for i in range(len(NAMES))],
        "annotations": [row | {"id": i} for i, row in enumerate(objects, 1)],
    }
    reference.createIndex()
    results = [
        {"image_id": i, "bbox": box, "score": float(score), "category_id": int(label)}
        for i, image in enumerate(detections)
        for box, score, label in zip(get_xywh(image), image.scores, image.labels, strict=True)
    ]
    reference.dataset["info"] = {}  # Some pycocotools releases require this key.
    evaluator = COCOeval(reference, reference.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator


def compute_reference_voc07(detections, ground_truths, label):
    """The development kit's loop, one detection at a time."""
    ground_truths = [ground_truth[ground_truth.labels == label] for ground_truth in ground_truths]
    objects = sum(int((~ground_truth.difficult).sum()) for ground_truth in ground_truths)
    rows = [(float(d.scores[j]), i, j) for i, d in enumerate(detections) for j in range(len(d))]
    matched_objects = set()
    is_true_positive = []
    inclusive = torch.tensor([0, 0, 1, 1], dtype=torch.float64)
    for _, i, j in sorted(rows, key=lambda row: -row[0]):
        if detections[i].labels[j] != label:
            continue
        overlaps = box_iou(
            detections[i].boxes_xyxy[j, None] + inclusive, ground_truths[i].boxes_xyxy + inclusive
        )[0]
        if not len(overlaps) or overlaps.max() < 0.5:
            is_true_positive.append(False)
        else:
            best = int(overlaps.argmax())
            if not ground_truths[i].difficult[best]:
                is_true_positive.append((i, best) not in matched_objects)
                matched_objects.add((i, best))
    if not objects:
        return None
    curve = [(hits / objects, hits / n) for n, hits in enumerate(np.cumsum(is_true_positive), 1)]
    return np.mean([max([p for r, p in curve if r >= level / 10], default=0) for level in range(11)])


@given(st.integers(0, 10**6))
def test_coco_metrics_equal_pycocotools(seed):
    detections, ground_truths = generate_random_scenes(seed, crowds=0.15)

    scores = score_detections(detections, ground_truths, NAMES)

    expected = evaluate_with_pycocotools(detections, ground_truths)
    assert [-1 if scores[key] is None else scores[key] for key in COCO_KEYS] == pytest.approx(
        expected.stats.tolist(), abs=1e-12
    )
    per_class = [-1 if row["ap"] is None else row["ap"] for row in scores["per_class"].values()]
    assert per_class == pytest.approx(expected.eval["precision"][..., 0, -1].mean((0, 1)).tolist(), abs=1e-12)


@given(st.integers(0, 10**6))
def test_voc07_equals_reference_loop(seed):
    detections, ground_truths = generate_random_scenes(seed, difficult=0.25)

    per_class = score_detections(detections, ground_truths, NAMES)["per_class"]

    expected = [compute_reference_voc07(detections, ground_truths, label) for label in range(len(NAMES))]
    assert [row["voc07_ap50"] for row in per_class.values()] == pytest.approx(expected)


def test_chunked_matching_gives_same_scores(monkeypatch):
    scenes = generate_random_scenes(1, crowds=0.15, difficult=0.15)
    expected = score_detections(*scenes, NAMES)

    monkeypatch.setattr("cascade_hqp.metrics.matching._MAX_PAIRS_PER_ITERATION", 1)

    assert score_detections(*scenes, NAMES) == expected


def test_voc07_matches_hand_calculation():
    scores = score_detections(
        [create_detections([LEFT, BACKGROUND, RIGHT], [0.9, 0.8, 0.7])],
        [GroundTruth.from_arrays([LEFT, RIGHT], [0, 0])],
        ["a"],
    )

    # Precision is 1 up to recall 0.5 (six levels) and 2/3 from there (five).
    assert scores["voc07_map50"] == pytest.approx((6 + 5 * 2 / 3) / 11)


@pytest.mark.parametrize(
    ("detections", "ground_truth", "expected"),
    [
        (create_detections([LEFT], [0.9]), GroundTruth.from_arrays([LEFT], [0]), 1),
        (create_detections([], []), GroundTruth.from_arrays([LEFT], [0]), 0),
        (create_detections([LEFT], [0.02]), GroundTruth.from_arrays([LEFT], [0]), 1),
        (
            create_detections([LEFT], [0.9]),
            GroundTruth.from_arrays([LEFT, RIGHT], [0, 0], difficult=[0, 1]),
            1,
        ),
        (
            create_detections([RIGHT, LEFT], [0.9, 0.8]),
            GroundTruth.from_arrays([LEFT, RIGHT], [0, 0], difficult=[0, 1]),
            1,
        ),
        (
            create_detections([[100, 0, 110, 10], LEFT], [0.9, 0.8]),
            GroundTruth.from_arrays([LEFT, RIGHT], [0, 0], difficult=[0, 1]),
            0.5,
        ),
        (
            create_detections([[100, 0, 110, 10], LEFT], [0.9, 0.8]),
            GroundTruth.from_arrays([LEFT, RIGHT], [0, 0], iscrowd=[0, 1]),
            1,
        ),
        (create_detections([RIGHT, LEFT], [0.9, 0.8], [1, 0]), GroundTruth.from_arrays([LEFT], [0]), 1),
    ],
    ids=[
        "the first image, class and annotation",
        "no detections",
        "a low score counts",
        "a difficult object missed",
        "a difficult object found",
        "a part of a difficult object is a false positive",
        "a part of a crowd is ignored",
        "a class with no objects is excluded",
    ],
)
def test_edge_cases_in_coco_and_voc07(detections, ground_truth, expected):
    scores = score_detections([detections], [ground_truth], ["a", "b"])

    assert [scores["ap"], scores["voc07_map50"]] == pytest.approx([expected, expected])
    assert scores["ap_small"] is None
    assert scores["per_class"]["b"]["ap"] is None


def test_max_detections_is_reported_and_configurable():
    boxes = [[50 * i, 0, 50 * i + 40, 40] for i in range(150)]
    arguments = [create_detections(boxes, [0.9] * 150)], [GroundTruth.from_arrays(boxes, [0] * 150)], ["a"]

    limited, raised = score_detections(*arguments), score_detections(*arguments, max_detections=300)

    assert (limited["max_detections"], limited["detections_over_limit"]) == (100, 50)
    assert [limited["ar100"], limited["voc07_map50"]] == pytest.approx([2 / 3, 1])
    assert [raised["ap"], raised["ar300"], raised["detections_over_limit"]] == pytest.approx([1, 1, 0])


def test_scores_are_none_without_objects():
    scores = score_detections([create_detections([LEFT], [0.9])], [GroundTruth.from_arrays([], [])], ["a"])

    assert scores["ap"] is scores["voc07_map50"] is None


@pytest.mark.parametrize(
    ("detections", "message"),
    [
        ([create_detections([LEFT], [0.9], [1])], "labels from 0 to 0"),
        ([create_detections([LEFT], [np.nan])], "NaN"),
        ([], "same images"),
    ],
)
def test_rejects_inconsistent_input(detections, message):
    with pytest.raises(InputError, match=message):
        score_detections(detections, [GroundTruth.from_arrays([LEFT], [0])], ["a"])


def test_best_f1_threshold_matches_hand_calculation():
    ground_truths = [GroundTruth.from_arrays([LEFT, RIGHT], [0, 0])]

    # F1 after each detection is 2/3, 2/4, 4/5, 4/6.
    distinct = create_detections([LEFT, BACKGROUND, RIGHT, BACKGROUND], [0.9, 0.8, 0.6, 0.2])
    assert find_best_f1_threshold([distinct], ground_truths) == pytest.approx(0.4)
    # The second true positive is tied with three false positives: 2/3 against 4/7.
    tied = create_detections([LEFT, RIGHT, *[BACKGROUND] * 3], [0.9, *[0.5] * 4])
    assert find_best_f1_threshold([tied], ground_truths) == pytest.approx(0.7)
    assert find_best_f1_threshold([create_detections([], [])], ground_truths) == 0.5


def test_best_ious_exclude_difficult_objects():
    ground_truth = GroundTruth.from_arrays([LEFT, RIGHT, BACKGROUND], [0, 0, 0], difficult=[0, 1, 0])

    assert compute_best_ious(to_box_tensor([[0, 0, 40, 20], [0, 0, 4, 4]]), ground_truth).tolist() == [0.5, 0]
    assert compute_best_ious(to_box_tensor([]), ground_truth).tolist() == [0, 0]
