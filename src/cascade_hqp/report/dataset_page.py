"""The HTML page that describes a dataset."""

from collections import Counter
from pathlib import Path

import numpy as np

from cascade_hqp.data.schema import class_names
from cascade_hqp.drawing import Color, get_class_color
from cascade_hqp.report import charts
from cascade_hqp.report.gallery import GALLERY_SIZE, OverlayBox, Thumbnail, create_thumbnail
from cascade_hqp.report.page import write_page
from cascade_hqp.report.summary import DatasetSummary, SplitSummary
from cascade_hqp.structures.boxes import xywh_to_xyxy


def write_dataset_report(
    summary: DatasetSummary, path: Path, *, title: str = "Dataset", gallery_size: int = GALLERY_SIZE
) -> None:
    """Write the counts, problems, box statistics and `gallery_size` images of each split as one HTML file."""
    write_page(
        path,
        "dataset.html",
        title=title,
        summary=summary,
        max_instance_count=max([1, *map(sum, summary.instances.values())]),
        charts=_plot_box_statistics(list(summary.splits.values())),
        galleries={name: _create_galleries(split, gallery_size) for name, split in summary.splits.items()},
    )


def _plot_box_statistics(splits: list[SplitSummary]) -> dict[str, str]:
    corners, sizes = np.hsplit(np.concatenate([split.get_normalized_xywh() for split in splits]), 2)
    if not len(sizes):
        return {}
    areas = np.concatenate([split.objects["bbox"][:, 2:].prod(axis=1) for split in splits])
    return {
        "Box centres": charts.plot_density(corners + sizes / 2, "x", "y", invert_y=True),
        "Box shapes, as fractions of the image": charts.plot_density(sizes, "Width", "Height"),
        "Box sizes, with COCO's bounds at 32 and 96": charts.plot_size_histogram(np.sqrt(areas)),
    }


def _create_galleries(split: SplitSummary, size: int) -> dict[str, list[Thumbnail]]:
    """Sample the images with and without objects evenly, but take a model's least confident labels first."""
    empty = np.flatnonzero(split.counts == 0)
    labelled = np.flatnonzero(split.counts)
    if split.is_model_labelled:
        min_scores = np.full(len(split.dataset), np.inf)
        np.minimum.at(
            min_scores, split.image_indices[split.is_object], split.objects["score"][split.is_object]
        )
        labelled = labelled[min_scores[labelled].argsort(kind="stable")][:size]
    return {
        "empty": _sample_thumbnails(split, empty, size),
        "labelled": _sample_thumbnails(split, labelled, size),
    }


def _sample_thumbnails(split: SplitSummary, rows: np.ndarray, size: int) -> list[Thumbnail]:
    indices = np.linspace(0, len(rows) - 1, min(size, len(rows))).round().astype(int)
    return [_create_labelled_thumbnail(split, index) for index in rows[indices].tolist()]


def _create_labelled_thumbnail(split: SplitSummary, index: int) -> Thumbnail:
    is_in_image = split.image_indices == index
    objects = {key: column[is_in_image] for key, column in split.objects.items()}
    names = class_names(split.dataset)
    labels = objects["category"]
    is_object = split.is_object[is_in_image]
    scores = objects.get("score", np.full(len(labels), np.nan))
    columns = xywh_to_xyxy(objects["bbox"]), labels, scores, objects["iscrowd"] | objects["difficult"]
    boxes = [
        OverlayBox(xyxy, names[label], score, get_class_color(label), ignored)
        for xyxy, label, score, ignored in zip(*(column.tolist() for column in columns), strict=True)
    ]
    counts = Counter(labels[is_object].tolist()).most_common()
    legend: dict[str, Color | None] = {f"{n} {names[label]}": get_class_color(label) for label, n in counts}
    if split.is_model_labelled and counts:
        legend[f"lowest score {scores[is_object].min():.2f}"] = None
    ignore_region_count = np.count_nonzero(~is_object)
    if ignore_region_count:
        legend[f"{ignore_region_count} ignored"] = None
    return create_thumbnail(split.dataset, index, boxes, legend)
