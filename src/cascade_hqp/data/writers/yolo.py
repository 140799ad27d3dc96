"""Writing a dataset as YOLO text labels with a `data.yaml`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from datasets import Dataset

from cascade_hqp.data.schema import (
    find_model_labelled_rows,
)
from cascade_hqp.data.writers.formatting import (
    format_score,
    get_class_names,
    get_split_name,
    list_objects,
    write_text,
)
from cascade_hqp.data.writers.images import copy_images
from cascade_hqp.io.output_names import UniqueNameAllocator

logger = logging.getLogger(__name__)

YOLO_SCORES_SUFFIX = ".scores"


def write_yolo(splits: Mapping[str, Dataset], output_directory: Path) -> None:
    region_count = 0
    difficult_count = 0
    for split, dataset in splits.items():
        copies = copy_images(
            dataset, output_directory / "images" / get_split_name(split), UniqueNameAllocator()
        )
        for (row, image), is_model_labelled in zip(copies, find_model_labelled_rows(dataset), strict=True):
            entries = [entry for entry in list_objects(row) if not entry["iscrowd"]]
            label_file = output_directory / "labels" / get_split_name(split) / f"{image.stem}.txt"
            write_text(label_file, "".join(_format_yolo_line(entry, row) for entry in entries))
            if is_model_labelled:  # Ultralytics rejects a sixth column.
                scores = "".join(f"{format_score(entry['score'])}\n" for entry in entries)
                write_text(label_file.with_suffix(YOLO_SCORES_SUFFIX), scores)
            region_count += sum(row["objects"]["iscrowd"])
            difficult_count += sum(entry["difficult"] for entry in entries)
    if region_count or difficult_count:
        logger.warning(
            "YOLO has no flags: %d crowd or doubtful regions are omitted, and %d difficult objects become ordinary.",
            *(region_count, difficult_count),
        )
    write_text(output_directory / "data.yaml", _format_yolo_config(splits))


def _format_yolo_config(splits: Mapping[str, Dataset]) -> str:
    """Return `data.yaml`. Ultralytics requires the keys `train` and `val`, and images for both to train."""
    config: dict[str, Any] = {"train": "", "val": ""}
    config |= {get_split_name(split): f"images/{get_split_name(split)}" for split in splits}
    config["names"] = dict(enumerate(get_class_names(splits)))
    comment = ""
    if config["train"] and not config["val"]:
        config["val"] = config["train"]
        message = (
            "There is no validation split, so `val` lists the training images: scores on it are too high."
        )
        logger.warning("%s", message)
        comment = f"# {message}\n"
    return comment + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _format_yolo_line(entry: Mapping[str, Any], row: Mapping[str, Any]) -> str:
    x, y, width, height = entry["bbox"]
    center = (x + width / 2) / row["width"], (y + height / 2) / row["height"]
    normalized_box = (*center, width / row["width"], height / row["height"])
    return f"{entry['category']} {' '.join(f'{value:.7f}' for value in normalized_box)}\n"
