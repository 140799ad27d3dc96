"""Writing a dataset as COCO, VOC, YOLO or Parquet."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import unify_classes
from cascade_hqp.data.formats.parquet import write_parquet
from cascade_hqp.data.problems import iterate_image_cells, read_headers
from cascade_hqp.data.writers.coco import write_coco
from cascade_hqp.data.writers.voc import write_voc
from cascade_hqp.data.writers.yolo import write_yolo
from cascade_hqp.io.outputs import create_output_directory


def save_detection_dataset(
    dataset: Dataset | Mapping[str, Dataset], folder: str | os.PathLike[str], *, to: str = "parquet"
) -> None:
    """Write `dataset` atomically to the empty directory `folder` as `coco`, `voc`, `yolo` or `parquet`.

    Raises:
        InputError: If `folder` is in use or an image is unreadable.
    """
    splits = {"train": dataset} if isinstance(dataset, Dataset) else dataset
    if to not in _WRITERS:
        raise InputError(f"Unknown format '{to}'. Choose one of: {', '.join(_WRITERS)}.")
    if not splits or not all(re.fullmatch(r"\w+", split) for split in splits):
        raise InputError(f"Cannot write the splits {list(splits)}. Name them train, validation or test.")
    with create_output_directory(folder, "convert") as staging:
        for part in splits.values():
            read_headers(iterate_image_cells(part), len(part))
        _WRITERS[to](unify_classes(splits), staging)


_WRITERS: dict[str, Callable[[Mapping[str, Dataset], Path], None]] = {
    "coco": write_coco,
    "voc": write_voc,
    "yolo": write_yolo,
    "parquet": write_parquet,
}
