import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cascade_hqp.labeling.selection import LabelCandidates, ThresholdSelector
from cascade_hqp.structures.boxes import to_box_tensor
from cascade_hqp.structures.detections import Detections


def create_row(scores, labels, *, boxes=None, class_scores=(), logits=()):
    """By default the boxes do not overlap."""
    boxes = boxes or [[20 * index, 0, 20 * index + 10, 10] for index in range(len(scores))]
    detections = Detections(
        to_box_tensor(boxes), torch.tensor(scores), torch.tensor(labels, dtype=torch.long)
    )
    return {
        "candidates": LabelCandidates(detections, torch.tensor(class_scores), torch.tensor(logits)).to_cell()
    }


def select_labels(rows, classes=2, **options):
    calibration = ThresholdSelector(classes, 0.2, **options).calibrate_thresholds(lambda: rows)
    return calibration.thresholds, [calibration.label_row(candidate_row)["objects"] for candidate_row in rows]


def test_class_with_lower_scores_gets_lower_threshold():
    rows = [create_row([0.9, 0.25], [0, 1])] * 5 + [
        create_row([0.15, 0.15, 0.07, 0.07], [0, 1, 0, 1]),
        create_row([], []),
    ]

    thresholds, objects = select_labels(rows)

    assert thresholds == pytest.approx([0.2, 0.2 * 1.6 * 0.25 / 0.8])
    assert (objects[5]["category"], objects[5]["iscrowd"]) == ([1, 0, 1], [False, True, True])
    assert objects[5]["score"] == pytest.approx([0.15, 0.15, 0.07])
    assert objects[6]["bbox"] == []


def test_noise_does_not_dilute_peak_of_single_object():
    thresholds, (objects,) = select_labels([create_row([0.8, 0.05, 0.05, 0.05, 0.05], [0] * 5)], classes=1)

    assert thresholds == pytest.approx([0.2 * (0.64 + 4 * 0.0025) / 1.0 / 0.8])
    assert objects["iscrowd"] == [False]


@pytest.mark.parametrize(
    ("score", "logits", "is_labelled"),
    [(0.12, [[-2.0]], True), (0.12, [[-9.0]], False), (0.12, [], False), (0.04, [[3.0]], False)],
)
def test_low_score_class_needs_verifier_confirmation(score, logits, is_labelled):
    rows = [create_row([score], [0], class_scores=[[score]] * len(logits), logits=logits)] * 6

    thresholds, objects = select_labels(rows, classes=1)

    assert thresholds == pytest.approx([0.03 if is_labelled else 0.2])
    assert (False in objects[0]["iscrowd"]) is is_labelled


def test_verifier_corrects_class_and_duplicate_is_suppressed():
    # The annotator calls a shark a fish at 0.5 and a shark at 0.2; a second box is on the same shark.
    boxes = [[0, 0, 10, 10], [0, 0, 10, 14]]
    shark = create_row([0.5, 0.3], [0, 1], boxes=boxes, class_scores=[[0.5, 0.2]], logits=[[-6.0, 2.0]])
    fish = create_row([0.5], [0], class_scores=[[0.5, 0.2]], logits=[[-2.0, -10.0]])

    _, objects = select_labels([shark, fish])

    # Both mean logits are -4, so the bias cancels: the odds are 0.25 * e^(0.7 * 8) to 1.
    odds = 0.25 * math.exp(5.6)
    assert [cell["category"] for cell in objects] == [[1], [0]]
    assert objects[0]["score"] == pytest.approx([0.5 * odds / (1 + odds)])


def test_verifier_phrase_bias_is_subtracted():
    person = create_row([0.5], [0], class_scores=[[0.5, 0.2]], logits=[[-8.0, -3.0]])

    assert select_labels([person] * 3)[1][0]["category"] == [0]


@pytest.mark.parametrize("score", [0.0, 0.04])
def test_verifier_cannot_assign_class_outside_shortlist(score):
    rows = [
        create_row([0.5], [0], class_scores=[[0.5, score]], logits=[[-50.0, logit]])
        for logit in (50.0, -50.0)
    ]

    assert select_labels(rows)[1][0]["category"] == [0]


def test_parts_and_groups_of_labelled_object_are_background():
    boxes = [[10, 10, 30, 30], [12, 12, 18, 18], [0, 0, 90, 90], [12, 12, 18, 18], [50, 50, 60, 60]]

    _, (objects,) = select_labels([create_row([0.9, 0.12, 0.12, 0.12, 0.12], [0, 0, 0, 1, 0], boxes=boxes)])

    assert objects["bbox"] == [[10, 10, 20, 20], [12, 12, 6, 6], [50, 50, 10, 10]]
    assert (objects["category"], objects["iscrowd"]) == ([0, 1, 0], [False, True, True])


def test_fixed_threshold_creates_no_ignore_regions():
    thresholds, (objects,) = select_labels([create_row([0.3, 0.25, 0.15], [0, 1, 1])], fixed=True)

    assert (thresholds, objects["category"], objects["iscrowd"]) == ([0.2, 0.2], [0, 1], [False, False])


@given(
    st.lists(
        st.lists(st.tuples(st.floats(0, 1, width=32), st.integers(0, 2)), max_size=6), min_size=1, max_size=6
    )
)
def test_labels_follow_class_thresholds_in_any_image_order(images):
    rows = [create_row([score for score, _ in boxes], [label for _, label in boxes]) for boxes in images]

    thresholds, objects = select_labels(rows, classes=3)

    assert select_labels(rows[::-1], classes=3) == (thresholds, objects[::-1])
    assert max(thresholds) <= 0.2
    float32_thresholds = torch.tensor(thresholds).tolist()
    for boxes, kept in zip(images, objects, strict=True):
        assert kept["iscrowd"].count(False) == sum(
            score >= float32_thresholds[label] for score, label in boxes
        )
