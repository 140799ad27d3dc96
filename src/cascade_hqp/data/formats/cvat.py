"""CVAT's own XML: "CVAT for images" and "CVAT for video"."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from cascade_hqp.core.errors import InputError
from cascade_hqp.data import problems
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation, assign_class_ids
from cascade_hqp.data.directories import IMAGE_DIRECTORY_HINT, DatasetDirectory
from cascade_hqp.data.parsing import MAX_DATASET_FILE_BYTES, read_xml, translate_entry_errors
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.shapes import enclose_ellipse, enclose_points, merge_grouped_boxes
from cascade_hqp.data.splits import infer_split_from_name
from cascade_hqp.data.values import (
    normalize_class_name,
    parse_class_name,
    parse_flag,
    parse_numbers,
    parse_size,
)

_SHAPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton")

_Shape = tuple[Element, Element]  # A shape, and the element with its label: the shape itself or its track.


def matches_format(_file: Path, text: str) -> bool:
    return bool(re.search(r"<annotations[\s>]", text)) and not re.search(r"<annotation[\s>]", text)


def read_cvat(directory: DatasetDirectory, file: Path, split: str | None) -> AnnotationSet:
    root = read_xml(file, MAX_DATASET_FILE_BYTES)
    tracks = root.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        raise InputError(
            f"{file} has the tracks of several tasks, and doesn't say which image each frame is. "
            "Export it as 'CVAT for images'."
        )
    shapes_by_frame: dict[int, list[_Shape]] = defaultdict(list)
    for track in tracks:
        with translate_entry_errors(file, f"<track> {track.get('id')}"):
            # An export has a shape for every frame, and ends each visible interval with `outside="1"`.
            for shape in track:
                if shape.tag != "attribute" and not parse_flag(shape.get("outside")):
                    shapes_by_frame[int(shape.attrib["frame"])].append((shape, track))
    images = root.findall("image")
    if images or not tracks:
        samples = _read_images(directory, file, split, images, shapes_by_frame)
    else:
        samples = _read_frames(
            directory, file, shapes_by_frame, infer_split_from_name(tracks[0].get("subset", ""))
        )
    declared = [
        normalize_class_name(label.findtext("name", ""))
        for label in root.iterfind("meta//labels/label")
        if label.findtext("type") not in _SHAPES_WITHOUT_AREA and label.findtext("name")
    ]
    return AnnotationSet(file, samples, assign_class_ids(samples, declared), "xyxy", ["xyxy"])


def _read_images(
    directory: DatasetDirectory,
    file: Path,
    split: str | None,
    images: Sequence[Element],
    shapes_by_frame: dict[int, list[_Shape]],
) -> list[ImageAnnotation]:
    by_subset: dict[str, list[ImageAnnotation]] = defaultdict(list)
    for image in images:
        with translate_entry_errors(file, f"<image> '{image.get('name', image.get('id'))}'"):
            shapes = [(shape, shape) for shape in image]
            sample = _read_sample(
                shapes + (shapes_by_frame.get(int(image.attrib["id"]), []) if shapes_by_frame else [])
            )
            sample.image, sample.image_id = image.attrib["name"], image.get("id")
            sample.declared_size = parse_size(image.get("width"), image.get("height"))
            by_subset[image.get("subset", "")].append(sample)
    for subset, samples in by_subset.items():
        # A project export has a directory for each subset, which the image names omit.
        prefix = f"images/{subset}/" if subset and (file.parent / "images" / subset).is_dir() else ""
        names = [prefix + sample.image for sample in samples]
        paths = directory.require_images(names, file, infer_split_from_name(subset) or split)
        for sample, path in zip(samples, paths, strict=True):
            sample.image, sample.split = path, infer_split_from_name(subset)
    return [sample for samples in by_subset.values() for sample in samples]


def _read_frames(
    directory: DatasetDirectory, file: Path, shapes_by_frame: dict[int, list[_Shape]], split: str | None
) -> list[ImageAnnotation]:
    """Return every frame in the directories of the tracked frames, since the file omits empty frames."""
    names = [f"frame_{number:06d}" for number in shapes_by_frame]
    frame_paths = directory.find_images(names, file, split)
    missing = [name for name, path in zip(names, frame_paths, strict=True) if path is None]
    if missing:
        raise InputError(
            f"{file}: the images of {len(missing)} frames were not found: "
            f"{format_truncated_list(missing)}. Export it with "
            f"'Save images', or {IMAGE_DIRECTORY_HINT}. If the frames have other names, export it as 'CVAT for images'."
        )
    directories = {path.parent for path in frame_paths if path}
    samples = []
    for path in directory.image_index.files:
        match = re.fullmatch(r"frame_(\d{6,})", path.stem.lower())
        if match and path.parent in directories:
            frame_index = int(match[1])
            with translate_entry_errors(file, f"frame {frame_index}"):
                sample = _read_sample(shapes_by_frame.get(frame_index, []))
            sample.image = path
            sample.image_id = frame_index
            sample.split = split
            samples.append(sample)
    return samples


def _read_sample(shapes: Iterable[_Shape]) -> ImageAnnotation:
    parts, omissions = [], []
    for shape, label_element in shapes:
        xyxy = None if shape.tag in _SHAPES_WITHOUT_AREA else _compute_bounds(shape)
        if xyxy is None:
            omissions.append(problems.NOT_A_BOX)
            continue
        flags = {flag.get("name"): parse_flag(flag.text) for flag in shape.iterfind("attribute")}
        box = BoxAnnotation(
            xyxy,
            parse_class_name(label_element.attrib["label"]),
            iscrowd=flags.get("is_crowd") or flags.get("iscrowd", False),
            difficult=flags.get("difficult", False),
            rotation=parse_numbers([shape.get("rotation", 0)])[0] if shape.tag == "box" else 0,
        )
        is_part = shape.tag in ("polygon", "mask") and label_element.get("group_id", "0") != "0"
        parts.append((box, label_element.get("group_id") if is_part else None))
    return ImageAnnotation(None, merge_grouped_boxes(parts), problems=omissions)


def _compute_bounds(shape: Element) -> list[float] | None:
    def parse_attributes(*names: str) -> list[float]:
        return parse_numbers([shape.attrib[name] for name in names])

    match shape.tag:
        case "box":
            return parse_attributes("xtl", "ytl", "xbr", "ybr")
        case "polygon":
            return enclose_points(parse_numbers(re.split("[,;]", shape.attrib["points"].strip("; "))))
        case "ellipse":
            return enclose_ellipse(
                parse_attributes("cx", "cy", "rx", "ry"), parse_numbers([shape.get("rotation", 0)])[0]
            )
        case "mask":  # CVAT crops a mask to its bounding box.
            left, top, width, height = parse_attributes("left", "top", "width", "height")
            return [left, top, left + width, top + height]
        case "cuboid":
            corners = [f"{corner}{face}" for corner in ("tl", "bl", "tr", "br") for face in "12"]
            return enclose_points(parse_attributes(*(axis + corner for corner in corners for axis in "xy")))
    return None
