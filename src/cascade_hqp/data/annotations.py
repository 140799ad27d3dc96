"""The readers' output: annotations before images are opened and boxes are validated."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cascade_hqp.data.box_formats import BOX_FORMATS

# The `label_problems` entry that distinguishes a missing label file from an empty one.
NO_LABEL_FILE = "images with no label file, counted as empty"


class BoxAnnotation(NamedTuple):
    """One object as its annotation file declares it.

    `area` and `score` are NaN if undeclared. `rotation` is in degrees about the center.
    """

    coordinates: Sequence[float]
    name: str
    iscrowd: bool = False
    difficult: bool = False
    area: float = math.nan
    score: float = math.nan
    rotation: float = 0.0


@dataclass(slots=True)
class ImageAnnotation:
    """The annotation of one image.

    Attributes:
        image: The reference in the annotation file, which the reader replaces with the resolved path.
        split: The split that the annotation file declares.
        problems: Omissions by the reader, for the `label_problems` column.
        content: The encoded image, if it exists only inside the annotation file.
        string_id: The image's id in a COCO file, verbatim, if it is a JSON string.
        ignore_regions: The coordinates of regions that are neither objects nor background, for any class.
        is_model_labelled: Whether a model made the labels, if the source records it. Otherwise the scores decide.
        group: A key shared by images that must be in one cross-validation fold, such as adjacent video frames.
    """

    image: Any
    boxes: list[BoxAnnotation]
    declared_size: tuple[float, float] | None = None
    image_id: object = None
    split: str | None = None
    problems: Sequence[str] = ()
    content: bytes | None = None
    string_id: str | None = None
    ignore_regions: list[Sequence[float]] = field(default_factory=list)
    is_model_labelled: bool | None = None
    group: str | None = None


@dataclass
class AnnotationSet:
    """The annotations of one split or one annotation file.

    Attributes:
        classes: The dataset's own id for each name.
        default_format: The box format that the file format prescribes, if any.
        possible_formats: The allowed box formats. A single entry disables inference.
        is_drawn_upright: Whether the tool is known to apply EXIF rotation, whatever image size it declares.
        from_coco: Whether a COCO file declared the ids in `classes`.
    """

    source: object
    annotations: list[ImageAnnotation]
    classes: Mapping[str, int]
    default_format: str | None
    possible_formats: Sequence[str] = BOX_FORMATS
    is_drawn_upright: bool = False
    from_coco: bool = False


def assign_class_ids(samples: Iterable[ImageAnnotation], declared: Iterable[str] = ()) -> dict[str, int]:
    """Assign ids to `declared`, then to the other used names in sorted order. Integer names are their own ids."""
    used = {box.name for sample in samples for box in sample.boxes}
    if not declared and all(name.isdecimal() and name == str(int(name)) for name in used):
        return {name: int(name) for name in sorted(used, key=int)}
    return {name: index for index, name in enumerate(dict.fromkeys([*declared, *sorted(used)]))}
