"""Selection of the split and images to score, excluding training images and model labels."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.problems import iterate_image_cells
from cascade_hqp.data.schema import find_model_labelled_rows, get_ground_truth_arrays, get_object_columns
from cascade_hqp.data.splits import EVALUATION_SPLITS
from cascade_hqp.io.provenance import TrainingRecord, identify_images


@dataclass(frozen=True)
class ImageSelection:
    """The `rows` to score. `training_images` and `model_labelled_images` count `left_out` and `scored`."""

    rows: list[int]
    knows_training_images: bool
    training_images: dict[str, int]
    model_labelled_images: dict[str, int]


def rank_splits(splits: Mapping[str, Dataset]) -> list[str]:
    """Return the splits to score by default, best first.

    Those with true labels come first, then the model-labelled ones. `train` is a candidate only if no
    other split is as good.
    """
    names = [name for name in dict.fromkeys([*EVALUATION_SPLITS, *splits]) if name in splits]
    labelled = [name for name in names if _find_rows_with_objects(splits[name]).any()]
    with_ground_truth = [
        name
        for name in labelled
        if (_find_rows_with_objects(splits[name]) & ~find_model_labelled_rows(splits[name])).any()
    ]
    candidates = with_ground_truth or labelled or names
    return [name for name in candidates if name != "train"] or candidates


def find_training_rows(model_name: str | None, dataset: Dataset) -> np.ndarray | None:
    """Return a mask of the training images of `model_name` and their near copies, or None without a record."""
    record = TrainingRecord.from_checkpoint(model_name or "")
    if not record.digests and not record.signatures:
        return None
    identities = identify_images(iterate_image_cells(dataset), get_ground_truth_arrays(dataset))
    return np.array(record.find_seen_images(identities), dtype=bool)


def select_images(
    dataset: Dataset,
    training_rows: np.ndarray | None,
    *,
    limit: int | None,
    include_training_images: bool,
    include_model_labels: bool,
) -> ImageSelection:
    """Select the first `limit` rows that are neither training images nor model-labelled, unless included.

    Raises:
        InputError: If the excluded rows have all the objects.
    """
    is_training_image = np.zeros(len(dataset), dtype=bool) if training_rows is None else training_rows
    has_objects = _find_rows_with_objects(dataset)
    is_model_labelled = find_model_labelled_rows(dataset)
    is_eligible = np.ones(len(dataset), dtype=bool) if include_model_labels else ~is_model_labelled
    if has_objects.any() and not has_objects[is_eligible].any():
        raise InputError(
            f"All the objects in these {len(dataset):,} images are model-labelled (they have a `score` below 1), "
            "so a score would measure agreement with that model, not accuracy.\nEvaluate on true labels, such "
            "as images confirmed in `cascade-hqp teach`, or pass --include-model-labels."
        )
    if not include_training_images:
        is_eligible &= ~is_training_image
    if has_objects.any() and not has_objects[is_eligible].any():
        amount = "all" if is_training_image.all() else f"{is_training_image.sum():,} of these"
        raise InputError(
            f"The model was trained on {amount} {len(dataset):,} images, which leaves no object to score it "
            "on fairly. Any score that `train` measured on held-out images is in the model's README.md.\n"
            "Evaluate on other labelled images, or pass --include-training-images to see how well it fits these."
        )
    rows = np.flatnonzero(is_eligible)[:limit]
    end = rows[-1] + 1 if len(rows) and len(rows) == limit else len(dataset)

    def count_images(mask: np.ndarray, *, is_included: bool) -> dict[str, int]:
        return {"left_out": 0 if is_included else int(mask[:end].sum()), "scored": int(mask[rows].sum())}

    return ImageSelection(
        rows.tolist(),
        training_rows is not None,
        count_images(is_training_image, is_included=include_training_images),
        count_images(is_model_labelled, is_included=include_model_labels),
    )


def _find_rows_with_objects(dataset: Dataset) -> np.ndarray:
    """Return a mask of the rows with an object that is neither a crowd nor difficult."""
    objects, counts = get_object_columns(dataset)
    box_rows = np.repeat(np.arange(len(dataset)), counts)
    is_counted = ~(objects["iscrowd"] | objects["difficult"])
    return np.bincount(box_rows[is_counted], minlength=len(dataset)) > 0
