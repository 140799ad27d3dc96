"""Row access and formatting shared by the COCO, VOC and YOLO writers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset

from cascade_hqp.data.crowds import find_low_confidence_boxes
from cascade_hqp.data.schema import class_names


def list_objects(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    objects = row["objects"]
    return [dict(zip(objects, values, strict=True)) for values in zip(*objects.values(), strict=True)]


def is_low_confidence(entry: Mapping[str, Any]) -> bool:
    """Whether `entry` is a low-confidence pseudo-label rather than a crowd."""
    return bool(find_low_confidence_boxes(entry))


def format_score(score: float) -> str:
    return f"{score:.8g}"  # Enough digits that no float32 below 1 rounds to `HUMAN_SCORE`.


def get_class_names(splits: Mapping[str, Dataset]) -> list[str]:
    return class_names(next(iter(splits.values())))


def get_split_name(split: str) -> str:
    return "val" if split == "validation" else split


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
