"""Writing a dataset as COCO JSON."""

import itertools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset

from cascade_hqp.data.schema import (
    STRING_ID_COLUMN,
    get_coco_category_ids,
    get_object_columns,
    shift_to_positive,
)
from cascade_hqp.data.writers.formatting import (
    get_class_names,
    get_split_name,
    is_low_confidence,
    list_objects,
    write_text,
)
from cascade_hqp.data.writers.images import copy_images
from cascade_hqp.io.output_names import UniqueNameAllocator

logger = logging.getLogger(__name__)


def write_coco(splits: Mapping[str, Dataset], output_directory: Path) -> None:
    ids = _choose_category_ids(splits)
    categories = [
        {"id": id_, "name": name, "supercategory": ""}
        for id_, name in zip(ids, get_class_names(splits), strict=True)
    ]
    for split, dataset in splits.items():
        images: list[dict[str, Any]] = []
        sections: dict[str, list[dict[str, Any]]] = {"annotations": []}
        annotation_ids = itertools.count(1)  # pycocotools scores the id 0 as a miss.
        image_directory = output_directory / "images" / get_split_name(split)
        for row, image in copy_images(dataset, image_directory, UniqueNameAllocator()):
            images.append(_format_coco_image(row, image.name))
            for entry in list_objects(row):
                section = sections.setdefault(
                    "ignore_regions" if is_low_confidence(entry) else "annotations", []
                )
                keys = {
                    "id": next(annotation_ids),
                    "image_id": row["image_id"],
                    "category_id": ids[entry["category"]],
                }
                section.append(keys | _format_coco_object(entry))
        document = {"info": {}, "licenses": [], "categories": categories, "images": images, **sections}
        write_text(
            output_directory / "annotations" / f"instances_{get_split_name(split)}.json", json.dumps(document)
        )


def _choose_category_ids(splits: Mapping[str, Dataset]) -> list[int]:
    """Return the ids of COCO results, shifted if an object has the id 0, which CVAT reads as "no label"."""
    ids = get_coco_category_ids(next(iter(splits.values())))
    used_labels = {
        label for part in splits.values() for label in set(get_object_columns(part)[0]["category"])
    }
    if all(ids[label] > 0 for label in used_labels):
        return ids
    shifted_ids = shift_to_positive(ids)
    logger.warning(
        "Category ids are increased by %d, because CVAT needs them to start at 1. "
        "For COCO results that match the output, pass it to `detect --ids-from`.",
        shifted_ids[0] - ids[0],
    )
    return shifted_ids


def _format_coco_image(row: Mapping[str, Any], file_name: str) -> dict[str, Any]:
    fields = {"id": row["image_id"], "file_name": file_name, "width": row["width"], "height": row["height"]}
    if row.get(STRING_ID_COLUMN) is not None:  # Datumaro rejects an image whose `id` is not an integer.
        fields["original_id"] = row[STRING_ID_COLUMN]
    return fields


def _format_coco_object(entry: Mapping[str, Any]) -> dict[str, Any]:
    fields = {
        "bbox": [round(value, 3) for value in entry["bbox"]],
        "area": round(entry["area"], 3),
        "segmentation": [],
        "iscrowd": int(entry["iscrowd"]),
    }
    if entry["difficult"]:
        fields["difficult"] = True
    if "score" in entry:
        fields["score"] = entry["score"]
    return fields
