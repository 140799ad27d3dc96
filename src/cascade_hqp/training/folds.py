"""Cross-validation folds that keep near copies together, for any model."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csgraph

from cascade_hqp.io.provenance import ImageIdentity, TrainingRecord
from cascade_hqp.io.signatures import SignatureIndex

FOLD_COUNT = 6
MAX_HELD_OUT_IMAGES = 200
_MIN_CHAIN_LENGTH = 8


@dataclass(frozen=True)
class ImageInfo:
    """The metadata of one image that `assign_folds` uses.

    Attributes:
        is_complete: False if the image may have more objects than are labelled.
        group: Images with an equal value, such as adjacent video frames, count as near copies.
    """

    identity: ImageIdentity
    has_objects: bool
    is_model_labelled: bool = False
    is_complete: bool = True
    group: Hashable | None = None


@dataclass(frozen=True)
class FoldAssignment:
    """The use of one image in cross-validation.

    Attributes:
        fold: A model that is validated on this fold must not train on the image. None means that all may.
        is_held_out: Whether to predict the image, for calibration and model selection.
        is_scored: Whether that prediction may count in a reported score.
    """

    fold: int | None = None
    is_held_out: bool = False
    is_scored: bool = False


@dataclass(frozen=True)
class CrossValidationSplit:
    """An assignment for each image.

    Attributes:
        holds_out_unseen_images: False if no image is held out, or if the starting checkpoint was trained on those
            that are, because there are no others. No image is then scored.
    """

    assignments: list[FoldAssignment]
    holds_out_unseen_images: bool = False


def assign_folds(
    images: Sequence[ImageInfo],
    record: TrainingRecord,
    *,
    fold_count: int = FOLD_COUNT,
    max_held_out: int = MAX_HELD_OUT_IMAGES,
) -> CrossValidationSplit:
    """Assign groups of near copies to folds in turn, in the order of `images`.

    An image is scored only if its labels are complete and not model-made, `record` holds no near copy of it, and
    all of its near copies are in its fold. Nothing is held out unless two groups have objects.

    Args:
        record: The training images of the starting checkpoint.
        max_held_out: The limit on held-out images. Those that can be scored have priority.
    """
    is_seen = np.array([image.identity.digest in record.digests for image in images])
    complete_indices = [index for index, image in enumerate(images) if image.is_complete]
    candidates = sorted(complete_indices, key=lambda index: (is_seen[index], images[index].is_model_labelled))
    candidates = candidates[:max_held_out]
    copies = _find_copies(images, candidates)
    groups = _group_images(copies, len(images), fold_count)
    groups_with_objects = {group for group, image in zip(groups, images, strict=True) if image.has_objects}
    if len(groups_with_objects) < 2:
        return CrossValidationSplit([FoldAssignment()] * len(images))

    is_seen[candidates] = record.find_seen_images(images[index].identity for index in candidates)
    candidates = [index for index in candidates if (groups[copies[index]] == groups[index]).all()]
    unseen = [index for index in candidates if not is_seen[copies[index]].any()]
    has_unseen_objects = any(images[index].has_objects for index in unseen)
    held_out = unseen if has_unseen_objects else candidates

    held_out_groups = dict.fromkeys(groups[index] for index in held_out)
    group_folds = {group: index % fold_count for index, group in enumerate(held_out_groups)}
    assignments = [FoldAssignment(group_folds.get(group)) for group in groups]
    for index in held_out:
        is_scored = has_unseen_objects and not images[index].is_model_labelled
        assignments[index] = FoldAssignment(group_folds[groups[index]], is_held_out=True, is_scored=is_scored)
    return CrossValidationSplit(assignments, holds_out_unseen_images=has_unseen_objects)


def _find_copies(images: Sequence[ImageInfo], queries: Sequence[int]) -> dict[int, list[int]]:
    """Return the indices of each query's exact and near copies, including its own."""
    signature_index = SignatureIndex(image.identity.signature for image in images)
    indices_by_digest, indices_by_group = defaultdict(list), defaultdict(list)
    for index, image in enumerate(images):
        indices_by_digest[image.identity.digest].append(index)
        if image.group is not None:
            indices_by_group[image.group].append(index)
    copies = {}
    for query in queries:
        image = images[query]
        near_copies = signature_index.find_near_copies(image.identity.signature).tolist()
        copies[query] = indices_by_digest[image.identity.digest] + indices_by_group[image.group] + near_copies
    return copies


def _group_images(copies: dict[int, list[int]], image_count: int, fold_count: int) -> np.ndarray:
    """Return a group index for each image: its connected component in the graph of `copies`.

    The frames of a video form one long chain whose ends are unrelated, so a long component is split into segments.
    """
    edges = np.array([(query, copy) for query in copies for copy in copies[query]], np.int32).reshape(-1, 2)
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(image_count, image_count)).tocsr()
    component_count, components = csgraph.connected_components(graph, directed=False)
    roots = np.unique(components, return_index=True)[1]
    depths = csgraph.dijkstra(graph, directed=False, indices=roots, unweighted=True, min_only=True)
    depths = depths.astype(int)
    max_depths = np.zeros(component_count, int)
    np.maximum.at(max_depths, components, depths)
    segment_lengths = np.maximum(max_depths // fold_count + 1, _MIN_CHAIN_LENGTH)
    return components * fold_count + depths // segment_lengths[components]


def explain_missing_scores(images: Sequence[ImageInfo], record: TrainingRecord) -> str:
    """Return a sentence that says why cross-validation over `images` gave no score."""
    labelled = [image.identity for image in images if image.has_objects and not image.is_model_labelled]
    if not labelled:
        return "There is no score, because every image is model-labelled."
    if any(record.find_seen_images(labelled[:MAX_HELD_OUT_IMAGES])):
        return "There is no score, because the starting checkpoint was trained on these images or on near copies."
    return "There is no score, because there are too few images to validate on. Near copies count as one."
