"""Detection datasets in the Hub's layouts: a `Dataset`, or images with a `metadata.jsonl`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, DatasetInfo, Features, Image, concatenate_datasets
from datasets.table import InMemoryTable

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation, assign_class_ids
from cascade_hqp.data.assembly import build_label_tables
from cascade_hqp.data.box_formats import to_pixel_xyxy
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.ignore_regions import merge_ignore_regions
from cascade_hqp.data.parsing import read_json_lines
from cascade_hqp.data.problems import read_headers
from cascade_hqp.data.repair import repair_boxes
from cascade_hqp.data.schema import (
    class_names,
    create_detection_features,
    get_label_ids,
    is_from_coco,
    iterate_undecoded_rows,
    transform_column,
)
from cascade_hqp.data.splits import infer_split_from_name
from cascade_hqp.data.values import (
    normalize_class_name,
    parse_flag,
    parse_numbers,
    parse_optional_number,
    parse_size,
)
from cascade_hqp.io.images import ImageHeader

_OBJECT_KEYS = ("objects", "annotations", "annotation", "faces")
_BOX_KEYS = ("bbox", "bboxes", "boxes", "box")
_CLASS_KEYS = (
    *("category_name", "class_name", "category", "categories", "label", "labels", "class", "classes", "name"),
    *("category_id", "category_ids", "class_id", "class_ids", "class_labels"),
)

# Maps the paths of a split's non-embedded images to files, or raises `InputError`.
ImageLocator = Callable[[Sequence[str], str], list[Path]]


def has_label_columns(columns: Iterable[str]) -> bool:
    return not {*_OBJECT_KEYS, *_BOX_KEYS}.isdisjoint(columns)


def read_hub_splits(
    loaded: Dataset | Mapping[str, Dataset],
    source: object,
    box_format: str | None,
    locate: ImageLocator | None = None,
) -> dict[str, Dataset]:
    """Return each split in the dataset schema. A split that already has the schema keeps its extra columns."""
    splits = {
        split: merge_ignore_regions(dataset) for split, dataset in _normalize_split_names(loaded).items()
    }
    conforming_splits = {split for split, dataset in splits.items() if _has_schema(dataset)}
    for split, dataset in splits.items():
        dataset = (
            dataset if split in conforming_splits else _cast_image_column(dataset.with_format(None), source)
        )
        splits[split] = _resolve_image_paths(dataset, split, locate) if locate else dataset
    if conforming_splits == set(splits):
        box_format = box_format or "xywh"
        if box_format == "xywh" and all(map(_has_valid_boxes, splits.values())):
            return splits
    unformatted = {split: dataset.with_format(None) for split, dataset in splits.items()}
    annotation_sets = {
        split: _read_rows(dataset, f"{source} ({split})") for split, dataset in unformatted.items()
    }
    _assign_shared_class_ids(annotation_sets.values())
    headers, file_names = {}, {}
    for split, dataset in unformatted.items():
        headers[split], file_names[split] = _read_images(dataset, annotation_sets[split].source)
    tables = build_label_tables(annotation_sets, headers, file_names, box_format)
    return {
        split: _join_columns(unformatted[split], *tables[split], keep_columns=split in conforming_splits)
        for split in unformatted
    }


def read_metadata_files(directory: DatasetDirectory, files: Sequence[Path]) -> dict[str, AnnotationSet]:
    """Read the `metadata.jsonl` files of an ImageFolder dataset."""
    annotation_sets: dict[str, AnnotationSet] = {}
    for file in files:
        rows = list(read_json_lines(file))
        samples = [_read_row(row, None, f"{file}:{number}") for number, row in rows]
        images = directory.require_images([str(row.get("file_name")) for _, row in rows], file)
        for sample, image in zip(samples, images, strict=True):
            sample.image = image
            split = directory.infer_split(sample.image) or "train"
            annotation_sets.setdefault(split, AnnotationSet(file, [], {}, None)).annotations.append(sample)
    _assign_shared_class_ids(annotation_sets.values())
    return annotation_sets


def _normalize_split_names(loaded: Dataset | Mapping[str, Dataset]) -> dict[str, Dataset]:
    loaded_splits = {str(loaded.split or "train"): loaded} if isinstance(loaded, Dataset) else loaded
    splits: dict[str, Dataset] = {}
    for name, dataset in loaded_splits.items():
        standard_name = infer_split_from_name(name) or ("train" if len(loaded_splits) == 1 else name)
        if len(dataset):
            splits[name if standard_name in loaded_splits or standard_name in splits else standard_name] = (
                dataset
            )
    return splits


def _resolve_image_paths(dataset: Dataset, split: str, locate: ImageLocator) -> Dataset:
    """Replace the paths of non-embedded images with the results of `locate`."""
    cells = dataset.data.column("image")
    sizes = pc.binary_length(pc.struct_field(cells, "bytes")).to_pylist()
    paths = pc.struct_field(cells, "path").to_pylist()
    declared = list(dict.fromkeys(path for path, size in zip(paths, sizes, strict=True) if path and not size))
    files = dict(zip(declared, map(str, locate(declared, split)), strict=True)) if declared else {}
    if all(path == file for path, file in files.items()):
        return dataset
    located = pa.array([files.get(path, path) for path in paths], pa.string())
    return transform_column(
        dataset,
        "image",
        lambda old: pa.StructArray.from_arrays([old.field("bytes"), located], ["bytes", "path"]),
    )


def _has_schema(dataset: Dataset) -> bool:
    features = dataset.features
    try:
        expected = create_detection_features(class_names(dataset)).arrow_schema
    except (KeyError, TypeError, AttributeError):
        return False
    actual = features.arrow_schema
    return (
        isinstance(features.get("image"), Image)
        and all(field in list(actual) for field in expected if field.name != "objects")
        and all(field in list(actual.field("objects").type) for field in expected.field("objects").type)
    )


def _has_valid_boxes(dataset: Dataset) -> bool:
    lists = dataset.data.column("objects").combine_chunks().field("bbox")
    boxes = lists.flatten().flatten().to_numpy(zero_copy_only=False).reshape(-1, 4).astype(float)
    sizes = np.stack([dataset.data.column(name).to_numpy() for name in ("width", "height")], axis=1)
    sizes = sizes[lists.value_parent_indices().to_numpy()]
    _, _, problem_masks = repair_boxes(to_pixel_xyxy(boxes, sizes, "xywh"), sizes)
    return not any(affected.any() for affected in problem_masks.values())


def _read_rows(dataset: Dataset, source: str) -> AnnotationSet:
    label = _find_class_feature(dataset.features)
    names = [normalize_class_name(name) for name in label.names] if label else None
    rows = dataset.remove_columns([key for key, kind in dataset.features.items() if isinstance(kind, Image)])
    if not rows.column_names:
        raise InputError(f"{source} has images but no `objects` column. Pass a detection dataset.")
    samples = [_read_row(row, names, f"{source}, row {index}") for index, row in enumerate(rows)]
    classes: dict[str, int] = {}
    for id_, name in zip(get_label_ids(label) if label else (), names or (), strict=True):
        classes.setdefault(name, id_)
    from_coco = _has_schema(dataset) and is_from_coco(dataset)
    return AnnotationSet(source, samples, classes, None, from_coco=from_coco)


def _read_row(row: Any, names: Sequence[str] | None, location: str) -> ImageAnnotation:
    try:
        objects = next((row[key] for key in _OBJECT_KEYS if key in row), row) or []
        if isinstance(objects, Mapping):
            keys = [key for key, value in objects.items() if isinstance(value, list)]
            count = len(_get_first_value(objects, _BOX_KEYS) or ())
            if len(_get_first_value(objects, _CLASS_KEYS) or ()) != count:
                raise ValueError("it has unequal numbers of boxes and classes")
            objects = [{k: objects[k][i] for k in keys if len(objects[k]) == count} for i in range(count)]
        boxes = [_read_object(entry, names) for entry in objects]
        size = parse_size(row.get("width"), row.get("height"))
        return ImageAnnotation(None, boxes, size, row.get("image_id", row.get("id")))
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{location}: {error}. Each row needs `objects` with a `bbox` and a `category` for every object."
        ) from error


def _read_object(entry: Mapping[str, Any], names: Sequence[str] | None) -> BoxAnnotation:
    numbers, label = parse_numbers(_get_first_value(entry, _BOX_KEYS)), _get_first_value(entry, _CLASS_KEYS)
    if len(numbers) != 4:
        raise ValueError(f"a box has {len(numbers)} numbers, not 4")
    if label is None or (names is not None and label not in range(len(names))):
        raise ValueError(f"{label} is not one of the classes")
    name = normalize_class_name(label) if names is None else names[int(label)]
    crowd = parse_flag(entry.get("iscrowd") or entry.get("is_crowd"))
    difficult = parse_flag(entry.get("difficult") or entry.get("is_difficult"))
    area, score = parse_optional_number(entry.get("area")), parse_optional_number(entry.get("score"))
    return BoxAnnotation(numbers, name, crowd, difficult, area, score)


def _assign_shared_class_ids(annotation_sets: Iterable[AnnotationSet]) -> None:
    """Assign shared class ids to the splits without a `ClassLabel`. Integer classes keep their value as id."""
    unnamed = [annotation_set for annotation_set in annotation_sets if not annotation_set.classes]
    classes = assign_class_ids(sample for annotation_set in unnamed for sample in annotation_set.annotations)
    for annotation_set in unnamed:
        annotation_set.classes = classes


def _cast_image_column(dataset: Dataset, source: object) -> Dataset:
    if "image" not in dataset.column_names:
        column = next((key for key, kind in dataset.features.items() if isinstance(kind, Image)), None)
        if column is None:
            raise InputError(
                f"{source}: none of the columns {', '.join(dataset.column_names)} holds images. "
                "Call that column `image`."
            )
        dataset = dataset.rename_column(column, "image")
    try:  # Other Parquet writers store images as plain bytes, paths or structs.
        return dataset.cast_column("image", Image())
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"{source}: the `image` column must hold image files, as bytes or paths.") from error


def _read_images(dataset: Dataset, source: object) -> tuple[list[ImageHeader], list[str]]:
    """Return each image's header, and distinct file names."""
    names: list[str] = []

    def iterate_cells() -> Iterator[Mapping[str, Any]]:
        columns = [column for column in ("image", "file_name") if column in dataset.column_names]
        for index, row in enumerate(iterate_undecoded_rows(dataset.select_columns(columns))):
            cell = row["image"] or {}
            names.append(str(row.get("file_name") or PurePosixPath(cell.get("path") or "").name))
            yield {"bytes": cell.get("bytes"), "path": cell.get("path") or f"{source}, row {index}"}

    headers = read_headers(iterate_cells(), len(dataset))
    if len(set(names) - {""}) < len(names):
        names = [f"{i:06d}-{name}" if name else f"{i:06d}{headers[i].suffix}" for i, name in enumerate(names)]
    return headers, names


def _join_columns(dataset: Dataset, labels: pa.Table, features: Features, *, keep_columns: bool) -> Dataset:
    kept = ["image"]
    if keep_columns:
        kept = [key for key in dataset.column_names if key not in labels.column_names]
    info = DatasetInfo(features=Features({key: features[key] for key in labels.column_names}))
    return concatenate_datasets([dataset.select_columns(kept), Dataset(InMemoryTable(labels), info)], axis=1)


def _find_class_feature(features: Mapping[str, Any]) -> ClassLabel | None:
    objects = next((features[key] for key in _OBJECT_KEYS if key in features), features)
    fields = getattr(objects, "feature", objects)
    if not isinstance(fields, Mapping):
        return None
    label = next((fields[key] for key in _CLASS_KEYS if key in fields), None)
    label = getattr(label, "feature", label)
    return label if isinstance(label, ClassLabel) else None


def _get_first_value(entry: Mapping[str, Any], keys: Sequence[str]) -> Any:
    for key in keys:
        if key in entry:
            return entry[key]
    raise ValueError(f"found no '{keys[0]}' among {', '.join(entry)}")
