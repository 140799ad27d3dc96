"""Finds probable label errors in confirmed images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cascade_hqp.data.formats.project import BoxLabel, BoxXyxy, ImageRecord, remap_label_classes
from cascade_hqp.metrics.label_issues import find_label_issues
from cascade_hqp.structures.box_arrays import DetectionArrays, GroundTruthArrays
from cascade_hqp.teach.caches import ImageCache
from cascade_hqp.teach.store import Store
from cascade_hqp.teach.suggestions import compute_min_score, get_score

type BoxEmbeddings = Mapping[BoxXyxy, np.ndarray]


@dataclass(frozen=True)
class LabelIssues:
    """Where the other confirmed images contradict an image's labels.

    Attributes:
        boxes: For each disputed box, by id, the class that it resembles more.
        missing: Detected objects that have no box.
    """

    boxes: Mapping[str, int] = field(default_factory=dict)
    missing: Sequence[BoxLabel] = ()

    def __bool__(self) -> bool:
        return bool(self.boxes or self.missing)


class LabelReview:
    """Holds the result of the last check.

    Attributes:
        judgeable_classes: The classes that it recognised well enough to find their errors.
    """

    def __init__(self, store: Store) -> None:
        self.judgeable_classes: set[int] = set()
        self._store = store
        self._issues: dict[str, LabelIssues] = {}
        self._embeddings = ImageCache[BoxEmbeddings]()

    def update_embeddings(
        self, image_id: str, embed_boxes: Callable[[Path, Sequence[BoxXyxy]], np.ndarray]
    ) -> bool:
        """Embed the image's new and moved boxes, and return whether it had any."""
        cached = self._embeddings.get(image_id) or {}
        boxes = [box.xyxy for box in self._store.images[image_id].boxes]
        new_boxes = [box for box in boxes if box not in cached]
        if not new_boxes or not self._store.check_readable(image_id):
            return False
        new_embeddings = embed_boxes(self._store.get_path(image_id), new_boxes)
        embeddings = {**cached, **dict(zip(new_boxes, new_embeddings, strict=True))}
        self._embeddings[image_id] = {box: embeddings[box] for box in boxes}
        return True

    def check_labels(self, detections: Mapping[str, Sequence[BoxLabel]], score_threshold: float) -> None:
        """Check the images that are the keys of `detections`, after `update_embeddings`.

        Args:
            detections: Of a model that was not trained on the image, with confidences as scores.
            score_threshold: That model's.
        """
        manifest = self._store.manifest
        class_ids, class_id_map = list(manifest.names), manifest.class_id_map
        images, labels, embeddings = {}, [], []
        for image_id, image_detections in detections.items():
            image = self._store.images[image_id].remap_classes(class_id_map)
            cached = self._embeddings.get(image_id) or {}
            if all(box.xyxy in cached for box in image.boxes):  # Otherwise the edit causes another check.
                images[image_id] = image
                labels.append(remap_label_classes(image_detections, class_id_map))
                embeddings.append(np.array([cached[box.xyxy] for box in image.boxes]))
        label_indices = {class_id: index for index, class_id in enumerate(class_ids)}
        check = find_label_issues(
            [_convert_detections(image_labels, label_indices, score_threshold) for image_labels in labels],
            [_convert_ground_truth(image, label_indices) for image in images.values()],
            class_count=len(class_ids),
            score_threshold=score_threshold,
            box_embeddings=embeddings,
        )
        issues = {}
        for (image_id, image), image_labels, result in zip(images.items(), labels, check.images, strict=True):
            boxes = {image.boxes[index].id: class_ids[label] for index, label in result.swapped.items()}
            issues[image_id] = LabelIssues(boxes, [image_labels[index] for index in result.missing])
        self._issues = issues
        self.judgeable_classes = set(class_ids) - {class_ids[label] for label in check.unjudgeable_classes}

    def get_issues(self, image_id: str) -> LabelIssues:
        """Return the issues of an image that the user has not resolved."""
        issues, image = self._issues.get(image_id), self._store.images[image_id]
        if not issues or not image.confirmed or image.reviewed:
            return LabelIssues()
        boxes = {
            box.id: issues.boxes[box.id]
            for box in image.boxes
            if issues.boxes.get(box.id, box.category) != box.category
        }
        return LabelIssues(boxes, list(filter(image.is_undecided, issues.missing)))

    def count_flagged_images(self) -> int:
        return sum(bool(self.get_issues(image_id)) for image_id in self._issues)


def _convert_detections(
    labels: Sequence[BoxLabel], label_indices: Mapping[int, int], score_threshold: float
) -> DetectionArrays:
    return DetectionArrays(
        np.reshape([label.xyxy for label in labels], (-1, 4)),
        np.array([compute_min_score(get_score(label), score_threshold) for label in labels]),
        np.array([label_indices[label.category] for label in labels]),
    )


def _convert_ground_truth(image: ImageRecord, label_indices: Mapping[int, int]) -> GroundTruthArrays:
    boxes_xyxy = np.reshape([box.xyxy for box in image.boxes], (-1, 4))
    return GroundTruthArrays(
        boxes_xyxy,
        labels=np.array([label_indices[box.category] for box in image.boxes]),
        iscrowd=np.array([box.iscrowd for box in image.boxes]),
        difficult=np.array([box.difficult for box in image.boxes]),
        area=(boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).prod(axis=1),
    )
