"""Labelled benchmark images, and mosaics built from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image

from cascade_hqp.data.classes import match_classes
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import class_names, disable_image_decoding, get_ground_truths
from cascade_hqp.data.splits import select_split
from cascade_hqp.io.images import load_image
from cascade_hqp.structures.detections import GroundTruth

MOSAIC_GRID_SIZE = 3


@dataclass(frozen=True)
class BenchmarkScene:
    """An image, its objects under the model's labels, and its fold: the parity of its id."""

    image: Image.Image
    ground_truth: GroundTruth
    fold: int


def load_scenes(directory: Path, names: Sequence[str]) -> list[BenchmarkScene]:
    """Return a dataset's images in the order of their ids, without the classes that the model lacks."""
    dataset = select_split(
        load_detection_dataset(directory), None, preferred_splits=["validation", "test", "train"]
    )
    labels = torch.full((len(class_names(dataset)),), -1)
    for label, match in enumerate(match_classes(names, class_names(dataset))):
        if match is not None:
            labels[match] = label
    rows = sorted(
        zip(disable_image_decoding(dataset), get_ground_truths(dataset), strict=True),
        key=lambda row: row[0]["image_id"],
    )
    return [
        BenchmarkScene(
            load_image(row["image"]),
            replace(ground_truth, labels=labels[ground_truth.labels])[labels[ground_truth.labels] >= 0],
            row["image_id"] % 2,
        )
        for row, ground_truth in rows
    ]


def build_mosaics(scenes: Sequence[BenchmarkScene]) -> list[BenchmarkScene]:
    """Return a mosaic for every nine scenes of one fold."""
    count = MOSAIC_GRID_SIZE**2
    folds = [[scene for scene in scenes if scene.fold == fold] for fold in (0, 1)]
    return [
        _build_mosaic(fold[start : start + count])
        for fold in folds
        for start in range(0, len(fold) - count + 1, count)
    ]


def _build_mosaic(scenes: Sequence[BenchmarkScene]) -> BenchmarkScene:
    """Pack the images at their original sizes, so that no method's tile grid aligns with them."""
    corners = []
    width = top = 0
    for start in range(0, len(scenes), MOSAIC_GRID_SIZE):
        row = [scene.image for scene in scenes[start : start + MOSAIC_GRID_SIZE]]
        left = 0
        for image in row:
            corners.append((left, top))
            left += image.width
        width = max(width, left)
        top += max(image.height for image in row)
    canvas = Image.new("RGB", (width, top), "grey")
    ground_truths = []
    for scene, corner in zip(scenes, corners, strict=True):
        canvas.paste(scene.image, corner)
        ground_truths.append(
            scene.ground_truth.with_boxes(scene.ground_truth.boxes_xyxy + torch.tensor(corner * 2))
        )
    return BenchmarkScene(canvas, GroundTruth.concatenate(ground_truths), scenes[0].fold)
