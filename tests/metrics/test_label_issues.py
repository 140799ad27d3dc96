import numpy as np
import pytest

from cascade_hqp.metrics.box_classifier import (
    cross_validate_discriminant,
    cross_validate_ridge,
    pack_box_embeddings,
)
from cascade_hqp.metrics.label_issues import ImageIssues, find_label_issues
from cascade_hqp.structures.box_arrays import DetectionArrays, GroundTruthArrays


def create_boxes(lefts):
    return np.array([[left, 0, left + 10, 10] for left in lefts], dtype=float).reshape(-1, 4)


def create_ground_truth(labels_by_left, crowd_lefts=()):
    iscrowd = np.isin(list(labels_by_left), crowd_lefts)
    labels = np.array(list(labels_by_left.values()), dtype=int)
    areas = np.full(len(labels), 100.0)
    return GroundTruthArrays(create_boxes(labels_by_left), labels, iscrowd, np.zeros_like(iscrowd), areas)


def create_detections(*rows):
    """Each row is `(left, label, score)`."""
    lefts, labels, scores = np.array(rows).reshape(-1, 3).T
    return DetectionArrays(create_boxes(lefts), scores, labels.astype(int))


def check_labels(detections, ground_truths, **options):
    return find_label_issues(detections, ground_truths, class_count=3, score_threshold=0.3, **options)


def test_finds_swapped_class_and_missing_box():
    detections = [create_detections((0, 0, 0.9), (20, 1, 0.8), (90, 0, 0.2))] * 10
    ground_truths = [create_ground_truth({0: 0, 20: 1}) for _ in range(10)]
    ground_truths[2] = create_ground_truth({0: 0, 20: 0})
    ground_truths[5] = create_ground_truth({20: 1})
    ground_truths[7] = create_ground_truth({0: 1, 20: 1}, crowd_lefts=[0])

    check = check_labels(detections, ground_truths)

    flagged = {index: issues for index, issues in enumerate(check.images) if issues}
    assert flagged == {2: ImageIssues(swapped={1: 1}), 5: ImageIssues(missing=[0])}
    assert check.unjudgeable_classes == [2]


def test_one_wrong_label_among_few_keeps_its_class_judgeable():
    detections = [create_detections((0, label, 0.9)) for label in (0, 0, 0, 1, 1, 1)]
    ground_truths = [create_ground_truth({0: label}) for label in (0, 0, 0, 0, 1, 1)]

    check = check_labels(detections, ground_truths)

    assert [issues.swapped for issues in check.images] == [{}, {}, {}, {0: 1}, {}, {}]
    assert check.unjudgeable_classes == [2]


def test_ignores_mistakes_that_the_model_makes_in_other_images():
    # The model calls every object of class 1 class 0, and has a false positive in each image.
    detections = [create_detections((0, 0, 0.9), (20, 0, 0.9), (90, 0, 0.9))] * 8

    check = check_labels(detections, [create_ground_truth({0: 0, 20: 1})] * 8)

    assert not any(check.images)
    assert check.unjudgeable_classes == [1, 2]


def test_overlapping_classes_do_not_dispute_each_other():
    detections = [create_detections((0, 0, 0.9), (1, 1, 0.9))] * 7 + [create_detections((0, 0, 0.9))]
    assert not any(check_labels(detections, [create_ground_truth({0: 0, 1: 1})] * 8).images)


def create_embeddings(true_labels, random, noise=0.05):
    features = np.eye(16)[true_labels] + noise * random.normal(size=(len(true_labels), 16))
    return pack_box_embeddings(features, features[:, :4], np.zeros((len(true_labels), 2)))


def find_swaps(true_labels, changed_labels, image_count=12):
    """Check images with objects of `true_labels`. `changed_labels` replaces the labels of some, by image index."""
    random = np.random.default_rng(0)
    embeddings = [create_embeddings(true_labels, random) for _ in range(image_count)]
    ground_truths = [
        create_ground_truth({20 * index: label for index, label in enumerate(labels)})
        for labels in (changed_labels.get(index, true_labels) for index in range(image_count))
    ]
    check = check_labels([create_detections()] * image_count, ground_truths, box_embeddings=embeddings)
    swaps = {index: issues.swapped for index, issues in enumerate(check.images) if issues}
    return swaps, check.unjudgeable_classes


def test_box_embeddings_find_swaps_on_undetected_objects():
    # No other image shows what class 1 looks like.
    assert find_swaps([0, 2], {4: [2, 2], 9: [1, 2]}) == ({4: {0: 0}}, [1])


def test_box_embeddings_find_an_error_that_repeats_in_one_image():
    swaps, _ = find_swaps([0, 0, 0, 1, 1], {3: [1, 1, 1, 1, 1]})
    assert swaps == {3: {0: 0, 1: 0, 2: 0}}


def test_box_embeddings_find_a_swap_among_more_boxes_than_kernel_centers(monkeypatch):
    monkeypatch.setattr("cascade_hqp.metrics.box_classifier._MAX_CENTERS", 16)
    assert find_swaps([0, 1, 2] * 20, {5: [1, 1, 2] + [0, 1, 2] * 19}) == ({5: {0: 0}}, [])


def test_single_class_has_no_swaps():
    assert find_swaps([1, 1], {}) == ({}, [0, 2])


@pytest.mark.parametrize("noise", [0, 1])
def test_indistinguishable_classes_are_not_flagged(noise):
    random = np.random.default_rng(0)
    embeddings = [create_embeddings([0, 0, 0], random, noise) for _ in range(30)]
    ground_truths = [create_ground_truth({0: 0, 20: 1, 40: 2})] * 30

    check = check_labels([create_detections()] * 30, ground_truths, box_embeddings=embeddings)

    assert not any(check.images)


def test_ridge_matches_plain_gaussian_process_regression():
    random = np.random.default_rng(0)
    vectors, targets = 0.4 * random.normal(size=(18, 8)), np.eye(3)[random.integers(3, size=18)]
    image_indices = np.arange(18) // 3
    covariance = np.exp(-0.5 * ((vectors[:, None] - vectors) ** 2).sum(-1)) + 0.04 * np.eye(18)

    results = cross_validate_ridge(vectors, targets, image_indices)

    for scores, groups in zip(results, (np.arange(18), image_indices), strict=True):
        means, variances = np.zeros((18, 3)), np.zeros((18, 1))
        for row in range(18):
            others = groups != groups[row]
            weights = np.linalg.solve(covariance[others][:, others], covariance[row, others])
            means[row] = weights @ targets[others]
            variances[row] = covariance[row, row] - weights @ covariance[row, others]
        np.testing.assert_allclose(scores, means / np.sqrt(variances / variances.mean()), atol=1e-6)


def test_discriminant_matches_hand_calculation():
    vectors = np.array([[0.0], [4], [2], [6]])

    scores = cross_validate_discriminant(vectors, np.eye(2)[[0, 1, 0, 1]], np.array([0, 0, 1, 1]))

    # The pooled variance is 1, plus 1 of shrinkage. With a pseudo-count of 0.5, the second image gives the means
    # 2 / 1.5 and 6 / 1.5, and their uncertainty multiplies the variance by 1 + 1 / 1.5.
    expected = -np.array([(4 / 3) ** 2, 4**2]) / (2 * 2 * 5 / 3)
    np.testing.assert_allclose(scores[0], expected)


def test_finds_missing_box_at_a_high_score_threshold():
    ground_truths = [create_ground_truth({0: 0})] * 9 + [create_ground_truth({})]
    detections = [create_detections((0, 0, 0.95))] * 10
    check = find_label_issues(detections, ground_truths, class_count=1, score_threshold=0.8)
    assert check.images[-1].missing == [0]


def test_accepts_empty_input():
    assert check_labels([], []).unjudgeable_classes == [0, 1, 2]
    assert check_labels([create_detections()], [create_ground_truth({})]).images == [ImageIssues()]
