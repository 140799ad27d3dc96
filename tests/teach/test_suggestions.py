import numpy as np
import pytest

from cascade_hqp.data.formats.project import BoxLabel, ImageRecord
from cascade_hqp.teach import caches, work_queue
from cascade_hqp.teach.selection import compute_uncertainty, select_most_informative
from cascade_hqp.teach.store import Store
from cascade_hqp.teach.suggestions import (
    Predictions,
    compute_min_score,
    filter_suggestions,
    find_nesting_classes,
)
from cascade_hqp.teach.thresholds import compute_savings, find_threshold_factor


def create_label(id_, x, category=1, score=None, width=10, **flags):
    return BoxLabel(id=id_, xyxy=(x, 0, x + width, 10), category=category, score=score, **flags)


def test_rescales_score_threshold_to_one_half():
    predictions = Predictions(
        [create_label("a", 0, score=score) for score in (0.01, 0.1, 0.2, 0.6, 1)], threshold=0.2
    )
    assert [label.score for label in predictions.rescale_scores()] == [0.25, 0.5, 0.75, 1]


def test_excludes_suggestions_on_boxed_or_rejected_objects():
    image = ImageRecord(
        name="a", boxes=[create_label("person", 0, width=30)], rejected=[create_label("no", 100)]
    )
    candidates = [
        create_label("same-person", 2, score=0.9, width=30),
        create_label("other-class", 1, 2, 0.9, width=30),
        create_label("vest", 5, 2, 0.6, width=16),
        create_label("rejected", 101, 2, 0.9),
        create_label("twin", 201, 2, 0.7),
        create_label("new", 200, score=0.8),
    ]
    assert [label.id for label in filter_suggestions(image, candidates)] == ["new", "vest"]


def test_drops_nested_suggestions_unless_the_labels_nest():
    image = ImageRecord(name="a", boxes=[create_label("drawn", 100, width=50)])
    candidates = [
        create_label("whole", 0, score=0.9, width=50),
        create_label("part", 5, score=0.8),
        create_label("other-class", 20, 2, 0.7),
        create_label("part-of-drawn", 105, score=0.6),
    ]
    nested = ImageRecord(name="b", boxes=[create_label("far", 0, width=50), create_label("near", 5)])
    assert find_nesting_classes([image]) == set()
    assert find_nesting_classes([image, nested]) == {1}
    assert [label.id for label in filter_suggestions(image, candidates)] == ["whole", "other-class"]
    assert filter_suggestions(image, candidates, nesting_classes={1}) == candidates


def test_counts_the_actions_that_each_suggestion_saves():
    boxes = [create_label(str(x), x) for x in (0, 20, 40)]
    suggestions = [
        create_label("right", 1),
        create_label("duplicate", 2),
        create_label("relabel", 20, 2),
        create_label("adjust", 45),
        create_label("replaces-adjusted", 40),
        create_label("background", 90),
    ]
    assert compute_savings(suggestions, boxes) == [1, -1, 0, 0, 0, -1]


@pytest.mark.parametrize(("right_score", "wrong_score"), [(0.25, 0.17), (0.6, 0.45)])
def test_threshold_separates_right_from_wrong_suggestions(right_score, wrong_score):
    images = [ImageRecord(name="a", boxes=[create_label("a", 0)], confirmed=True)] * 30
    detections = [[create_label("a", 0, score=right_score), create_label("b", 50, score=wrong_score)]] * 30
    assert wrong_score < 0.35 * find_threshold_factor(images, detections, 0.35, ()) < right_score
    assert find_threshold_factor([], [], 0.35, ()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("score", [0.05, 0.2, 0.7])
def test_min_score_inverts_confidence(score):
    confidence = Predictions([], 0.2).compute_confidence(create_label("a", 0, score=score))
    assert compute_min_score(confidence, 0.2) == pytest.approx(score)


def test_selects_next_image_by_coverage_and_uncertainty():
    seen, group, outlier = np.eye(3)
    candidates = np.stack([seen, seen, seen, outlier, group, group])
    assert select_most_informative(candidates, np.empty((0, 3)), np.zeros(6)) == 0
    assert select_most_informative(candidates, seen[None], np.array([1, 1, 1, 0, 0, 0.5])) == 5
    # By hand: (1 + 0.2) / 5.
    assert compute_uncertainty(
        [create_label("a", 0, score=0.5), create_label("b", 0, score=0.9)]
    ) == pytest.approx(0.24)


def test_example_limit_keeps_rare_classes_and_excludes_test_split(tmp_path, monkeypatch):
    monkeypatch.setattr(work_queue, "MAX_EXAMPLES", 2)
    store = Store(tmp_path)
    store.declare_classes(["common", "rare"])
    store.images = {
        name: ImageRecord(name=name, boxes=[create_label("a", 0)], confirmed=True) for name in "bcd"
    } | {
        "z": ImageRecord(name="z", boxes=[create_label("a", 0, 2)], confirmed=True),
        "a": ImageRecord(name="a", boxes=[create_label("a", 0, 2)], confirmed=True, split="test"),
    }
    queue = work_queue.WorkQueue.from_store(store, {})
    assert (queue.examples, queue.audited) == (["b", "z"], ["a", "c", "d"])


def test_the_image_cache_evicts_the_least_recently_used_and_holds_a_whole_work_queue():
    limit, cache = caches.MAX_CACHED_IMAGES, caches.ImageCache()
    for index in range(2 * limit):
        cache[str(index)] = []
        assert "0" in cache
    assert sorted(map(int, cache.list_ids())) == [0, *range(limit + 1, 2 * limit)]
    queue_size = (
        work_queue.MAX_EXAMPLES + work_queue.MAX_DRAFTS + work_queue.MAX_AUDITED + work_queue.MAX_CANDIDATES
    )
    assert 2 * queue_size < limit
