"""Converts a model's detections to the suggestions that the page shows."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from cascade_hqp.data.formats.project import BoxLabel, ImageRecord

# The confidence that corresponds to a model's score threshold, and the slider's initial value.
DEFAULT_CONFIDENCE = 0.5
MIN_CONFIDENCE = 0.05
MAX_SUGGESTIONS = 500

_MIN_NESTED_FRACTION = 0.05
_MAX_COMPARED_BOXES = 200


class Predictions(NamedTuple):
    """A model's detections in one image, and that model's score threshold."""

    labels: Sequence[BoxLabel]
    threshold: float

    def compute_confidence(self, label: BoxLabel) -> float:
        """Map a score piecewise linearly so that `threshold` gives 0.5. One slider then serves every model."""
        score = get_score(label)
        if label.iscrowd:  # An ignore region of a model-labelled dataset.
            return score / 2
        if score < self.threshold:
            return score / self.threshold / 2
        return 1 - (1 - score) / max(1 - self.threshold, 1e-6) / 2

    def rescale_scores(self, min_confidence: float = MIN_CONFIDENCE) -> list[BoxLabel]:
        """Return the detections from `min_confidence` up, with their confidences as scores."""
        confidences = map(self.compute_confidence, self.labels)
        return [
            label.model_copy(update={"score": round(confidence, 3), "iscrowd": False})
            for label, confidence in zip(self.labels, confidences, strict=True)
            if confidence >= min_confidence
        ]


def compute_min_score(confidence: float, threshold: float) -> float:
    """Return the score that `Predictions.compute_confidence` maps to `confidence`."""
    if confidence < DEFAULT_CONFIDENCE:
        return 2 * confidence * threshold
    return 1 - 2 * (1 - confidence) * (1 - threshold)


def filter_suggestions(
    image: ImageRecord, candidates: Iterable[BoxLabel], nesting_classes: Container[int] = ()
) -> list[BoxLabel]:
    """Return the best candidate on each object that the user has not boxed or rejected, by descending score.

    A candidate that is nested with a user's box or a better candidate is taken for a part or a group of objects, and
    dropped, unless its class is in `nesting_classes` or it is one of the image's stored model labels.
    """
    stored_ids = {label.id for label in image.predicted or ()}
    suggestions: list[BoxLabel] = []
    for label in sorted(candidates, key=get_score, reverse=True)[: len(image.boxes) + MAX_SUGGESTIONS]:
        if not image.is_undecided(label) or any(map(label.is_duplicate_of, suggestions)):
            continue
        may_nest = label.category in nesting_classes or label.id in stored_ids
        if may_nest or not any(map(label.is_nested_with, (*image.boxes, *suggestions))):
            suggestions.append(label)
    return suggestions


def find_nesting_classes(images: Iterable[ImageRecord]) -> frozenset[int]:
    """Return the classes whose labelled boxes often lie inside one another, as those of occluded objects do."""
    box_counts: Counter[int] = Counter()
    nested_counts: Counter[int] = Counter()
    for image in images:
        box_counts.update(box.category for box in image.boxes)
        nested_counts.update(_list_nested_classes(image.boxes[:_MAX_COMPARED_BOXES]))
    return frozenset(
        class_id
        for class_id, nested_count in nested_counts.items()
        if nested_count >= _MIN_NESTED_FRACTION * box_counts[class_id]
    )


@lru_cache(maxsize=1024)
def _list_nested_classes(boxes: tuple[BoxLabel, ...]) -> list[int]:
    """Return the class of each box that is nested with an earlier one."""
    objects = [box for box in boxes if not box.iscrowd]
    return [
        box.category for index, box in enumerate(objects) if any(map(box.is_nested_with, objects[:index]))
    ]


def round_model_score(score: float) -> float:
    """Round to four decimals, but not to 1, which marks a person's box in a dataset."""
    return min(round(score, 4), 0.9999)


def get_score(label: BoxLabel) -> float:
    return label.score or 0.0
