"""Object counts and label problems of a dataset."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.crowds import CROWD_HINT, find_crowd_only_classes, find_ignore_regions
from cascade_hqp.data.problems import check_images, format_truncated_list, label_problems
from cascade_hqp.data.schema import class_names, find_model_labelled_rows, get_column, get_object_columns

_MIN_BOX_SIZE = 4


@dataclass(frozen=True)
class SplitSummary:
    """One split's objects as flat arrays: the fields of the `objects` column, and each image index."""

    dataset: Dataset
    objects: dict[str, np.ndarray]
    image_indices: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        objects, counts = get_object_columns(dataset)
        return cls(dataset, objects, np.repeat(np.arange(len(counts)), counts))

    @cached_property
    def is_model_labelled(self) -> bool:
        return bool(find_model_labelled_rows(self.dataset).any())

    @cached_property
    def is_object(self) -> np.ndarray:
        """A mask of the boxes that are labels, excluding ignore regions."""
        return ~find_ignore_regions(self.objects)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of objects in each image."""
        return np.bincount(self.image_indices[self.is_object], minlength=len(self.dataset))

    def count_instances(self) -> Counter[str]:
        """Return the number of objects of each class."""
        names = class_names(self.dataset)
        counts = np.bincount(self.objects["category"][self.is_object], minlength=len(names)).tolist()
        return Counter(dict(zip(names, counts, strict=True)))

    def get_normalized_xywh(self) -> np.ndarray:
        """Return the boxes as fractions of their images."""
        sizes = np.array([get_column(self.dataset, "width"), get_column(self.dataset, "height")]).T
        return self.objects["bbox"] / np.tile(sizes[self.image_indices], 2)


@dataclass(frozen=True)
class DatasetSummary:
    """`instances` maps each class to its count in each of `splits`; `problems` are sentences."""

    splits: dict[str, SplitSummary]
    instances: dict[str, list[int]]
    problems: list[str]

    @property
    def totals(self) -> dict[str, list[int]]:
        """Counts of images and objects, for each split."""
        splits = self.splits.values()
        flagged = [(s.objects["difficult"] | s.objects["iscrowd"]) & s.is_object for s in splits]
        ignore_region_counts = [int((~split.is_object).sum()) for split in splits]
        return {
            "Objects": [int(split.counts.sum()) for split in splits],
            "Difficult or crowd": [int(flags.sum()) for flags in flagged],
            **({"Ignore regions": ignore_region_counts} if any(ignore_region_counts) else {}),
            "Images": [len(split.dataset) for split in splits],
            "Images with no object": [int((split.counts == 0).sum()) for split in splits],
        }


def summarize_dataset(splits: Mapping[str, Dataset], *, open_images: bool = True) -> DatasetSummary:
    """Count objects and look for problems. `open_images` also looks for damaged image files."""
    summaries = {name: SplitSummary.from_dataset(dataset) for name, dataset in splits.items() if len(dataset)}
    if not summaries:
        raise InputError("The dataset has no images. Check the path.")
    counts = [summary.count_instances() for summary in summaries.values()]
    instances = {name: [count[name] for count in counts] for split in counts for name in split}
    problems = [
        f"{name}: {problem}"
        for name, summary in summaries.items()
        for problem in _find_label_problems(summary)
        + (_find_image_problems(summary.dataset) if open_images else [])
    ]
    return DatasetSummary(summaries, instances, problems)


def _find_label_problems(split: SplitSummary) -> list[str]:
    file_names = get_column(split.dataset, "file_name")
    problems = []
    for kind, count in label_problems(split.dataset).items():
        cells = zip(file_names, get_column(split.dataset, "label_problems"), strict=True)
        affected_files = [file for file, cell in cells if kind in (cell or ())]
        problems.append(f"{kind}: {count:,}, in {format_truncated_list(affected_files)}")
    unused_classes = [name for name, count in split.count_instances().items() if not count]
    if unused_classes:
        problems.append(f"classes with no object: {format_truncated_list(unused_classes, limit=10)}")
    empty_files = [file_names[index] for index in np.flatnonzero(split.counts == 0)]
    if split.is_model_labelled and empty_files:
        file_list = format_truncated_list(empty_files)
        problems.append(f"images where the model labelled nothing: {len(empty_files):,}, {file_list}")
    crowd_only_classes = find_crowd_only_classes(split.dataset)
    if crowd_only_classes:
        class_list = format_truncated_list(crowd_only_classes, limit=10)
        problems.append(f"classes with only crowds, which are ignored: {class_list}. {CROWD_HINT}")
    is_too_small = split.objects["bbox"][:, 2:].min(axis=1) < _MIN_BOX_SIZE
    checks = {
        f"boxes under {_MIN_BOX_SIZE} pixels wide or high": is_too_small,
        "boxes that repeat another of the same class": _find_duplicate_boxes(split),
    }
    for kind, mask in checks.items():
        if mask.any():
            file_list = format_truncated_list(
                [file_names[index] for index in np.unique(split.image_indices[mask])]
            )
            problems.append(f"{kind}: {int(mask.sum()):,}, in {file_list}")
    return problems


def _find_duplicate_boxes(split: SplitSummary) -> np.ndarray:
    rows = np.column_stack([split.image_indices, split.objects["category"], split.objects["bbox"].round()])
    is_duplicate = np.ones(len(rows), dtype=bool)
    is_duplicate[np.unique(rows, axis=0, return_index=True)[1]] = False
    return is_duplicate


def _find_image_problems(dataset: Dataset) -> list[str]:
    try:
        check_images(dataset)
    except InputError as error:
        return [str(error)]
    return []
