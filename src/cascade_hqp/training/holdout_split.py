"""The labelled images that score a network which trains too slowly for cross-validation."""

from dataclasses import replace
from itertools import combinations

from cascade_hqp.data.schema import get_ground_truths
from cascade_hqp.io.provenance import TrainingRecord
from cascade_hqp.training.data import TrainingData, describe_images
from cascade_hqp.training.folds import FOLD_COUNT, assign_folds
from cascade_hqp.training.kernel_head.fitting import HeldOutPredictions
from cascade_hqp.training.pipeline import TrainingState

# A sixth of the images is held out, or a quarter while that is fewer than this.
_MIN_HELD_OUT_IMAGES = 5


def split_held_out_images(data: TrainingData, record: TrainingRecord, seed: int) -> TrainingData:
    """Return `data` with some of the kernel head's folds as `validation`, if it has none and any can be held out.

    The folds are those that leave the most classes both in the training images and in themselves.

    Args:
        record: The images that the starting checkpoint and the teacher were trained on.
    """
    if data.validation is not None:
        return data
    rows = data.shuffle_rows(seed)
    assignments = dict(
        zip(rows, assign_folds([data.images[x] for x in rows], record).assignments, strict=True)
    )
    scored_rows = [row for row in rows if assignments[row].is_scored]
    held_out_rows = scored_rows or [row for row in rows if assignments[row].is_held_out]
    labels = [
        set(ground_truth.labels[ground_truth.is_evaluated].tolist())
        for ground_truth in get_ground_truths(data.train)
    ]
    candidates = []
    for folds in combinations(range(FOLD_COUNT), _count_held_out_folds(data, len(held_out_rows))):
        train_rows = sorted(row for row in rows if assignments[row].fold not in folds)
        validation_rows = sorted(row for row in held_out_rows if assignments[row].fold in folds)
        train_labels = set().union(*(labels[row] for row in train_rows))
        validation_labels = set().union(*(labels[row] for row in validation_rows))
        if train_labels & validation_labels:
            rank = len(train_labels), len(validation_labels), len(train_rows)
            candidates.append((rank, train_rows, validation_rows))
    if not candidates:
        return data
    _, train_rows, validation_rows = max(candidates, key=lambda candidate: candidate[0])
    return replace(
        data,
        train=data.train.select(train_rows, keep_in_memory=True),
        images=[data.images[row] for row in train_rows],
        validation=data.train.select(validation_rows, keep_in_memory=True),
        is_validation_scored=bool(scored_rows),
    )


def select_held_out_predictions(state: TrainingState, split: TrainingData) -> HeldOutPredictions:
    """Return the kernel head's cross-validated predictions for the validation images of `split`."""
    if split.validation is None:
        return []
    if state.data.validation is not None:
        return state.kernel_fit.held_out
    digests = {image.identity.digest for image in describe_images(split.validation)}
    return [
        (assignment, prediction)
        for assignment, prediction in state.kernel_fit.held_out
        if state.views.images[assignment.image_index].identity.digest in digests
    ]


def _count_held_out_folds(data: TrainingData, folded_count: int) -> int:
    """Return how many folds to hold out, if `folded_count` images are divided among them."""
    image_count = len(data.train)
    target_count = max(image_count / FOLD_COUNT, min(image_count / 4, _MIN_HELD_OUT_IMAGES))
    # Where few images can be scored, such as the true labels among model-labelled ones, some must still train.
    return min(max(round(FOLD_COUNT * target_count / max(folded_count, 1)), 1), FOLD_COUNT // 2)
