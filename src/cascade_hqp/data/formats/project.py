"""The directory that `cascade-hqp teach` keeps: a class list, a label file for each image, and copies of the images.

Boxes name their class by id, and a merged class points to its target. So any edit, a merge included,
atomically replaces one small file, and the directory is always consistent.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, model_validator

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation
from cascade_hqp.data.project_manifest import MANIFEST_NAME

LABELS_DIRECTORY = "labels"
IMAGES_DIRECTORY = "images"
PROJECT_VERSION: Final = 2

BoxXyxy = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
Identifier = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
ImageState = Literal["new", "draft", "model", "confirmed"]

# A model's box repeats a person's above these overlaps. Classes may overlap, as a vest does its wearer.
_SAME_CLASS_IOU = 0.45
_OTHER_CLASS_IOU = 0.7
_REJECTED_IOU = 0.6
_NESTED_CONTAINMENT = 0.8
_MAX_GROUP_GAP_SECONDS = 1.0


class FrozenModel(BaseModel):
    """Immutable, so that threads can share it."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class ProjectClass(FrozenModel):
    """A class. `first_name` is what the dataset or the command line called it before it was renamed."""

    id: int
    name: Annotated[str, Field(min_length=1)]
    first_name: str | None = None
    merged_into: int | None = None
    removed: bool = False


class CheckpointRecord(FrozenModel):
    """The files that `teach` wrote to `directory`, which are the only ones that it may replace.

    Attributes:
        digests: The SHA-256 digests of each file. During a save, a file has its old and its new digest.
    """

    directory: Identifier
    digests: dict[str, tuple[str, ...]]


class ProjectManifest(FrozenModel):
    """`history` has the cross-validated AP50 that each number of confirmed images gave."""

    format: Literal["cascade-hqp-project"]
    version: Literal[2]
    id: str
    classes: tuple[ProjectClass, ...] = ()
    history: dict[int, float] = {}
    checkpoint: CheckpointRecord | None = None

    @model_validator(mode="before")
    @classmethod
    def upgrade_version(cls, document: Any) -> Any:
        """Migrate version 1, which lacks only fields whose defaults are right for it.

        It has no `checkpoint`, so its model directory counts as the user's and is never replaced.
        """
        if isinstance(document, dict) and document.get("version") == 1:
            return document | {"version": PROJECT_VERSION}
        return document

    @property
    def names(self) -> dict[int, str]:
        """The classes in use, by id."""
        return {
            entry.id: entry.name for entry in self.classes if entry.merged_into is None and not entry.removed
        }

    @property
    def class_id_map(self) -> dict[int, int]:
        """The class in use that each id now stands for. Removed classes have none."""
        class_id_map = {id_: id_ for id_ in self.names}
        merges = {entry.id: entry.merged_into for entry in self.classes if entry.merged_into is not None}
        while True:
            resolvable_ids = [id_ for id_, target in merges.items() if target in class_id_map]
            if not resolvable_ids:
                return class_id_map
            for class_id in resolvable_ids:
                class_id_map[class_id] = class_id_map[merges.pop(class_id)]


class BoxLabel(FrozenModel):
    """One box in pixels of the upright image. Only a model's boxes have a `score`."""

    id: Identifier
    xyxy: BoxXyxy
    category: int
    score: FiniteFloat | None = None
    iscrowd: bool = False
    difficult: bool = False

    def compute_iou(self, other: "BoxLabel") -> float:
        (a0, a1, a2, a3), (b0, b1, b2, b3) = self.xyxy, other.xyxy
        width, height = min(a2, b2) - max(a0, b0), min(a3, b3) - max(a1, b1)
        if width <= 0 or height <= 0:
            return 0.0
        return width * height / ((a2 - a0) * (a3 - a1) + (b2 - b0) * (b3 - b1) - width * height)

    def is_nested_with(self, other: "BoxLabel") -> bool:
        """Return whether the boxes have one class, and the smaller lies almost wholly inside the larger."""
        if self.category != other.category:
            return False
        (a0, a1, a2, a3), (b0, b1, b2, b3) = self.xyxy, other.xyxy
        intersection = max(min(a2, b2) - max(a0, b0), 0) * max(min(a3, b3) - max(a1, b1), 0)
        return intersection > _NESTED_CONTAINMENT * min((a2 - a0) * (a3 - a1), (b2 - b0) * (b3 - b1))

    def is_duplicate_of(self, other: "BoxLabel") -> bool:
        return self.compute_iou(other) > (
            _SAME_CLASS_IOU if self.category == other.category else _OTHER_CLASS_IOU
        )


class VideoFrame(FrozenModel):
    """Where an image comes from.

    Attributes:
        video: The video's path in the source directory.
        video_id: Identifies the video's content.
        index: The frame's index, from 0.
        seconds: Its time from the first frame.
    """

    video: str
    video_id: Identifier
    index: int
    seconds: FiniteFloat


class ImageRecord(FrozenModel):
    """An image and all that is known of its objects.

    Attributes:
        name: Its path in the directory or dataset that it came from.
        file: The path of its copy below `images`, once it has one.
        boxes: What a person drew or accepted.
        rejected: What a person deleted, which is not suggested again.
        predicted: A model's labels, or `None` unless it is model-labelled.
        predicted_threshold: The score threshold of the model that made `predicted`, if it is known.
        confirmed: A person says that `boxes` are all its objects.
        reviewed: A person has confirmed it again, so its label issues are no longer shown.
        edited: When a person last changed it, in seconds since 1970.
        revision: The number of edits applied. An edit states the revision that it is based on.
        last_edit_id: The id of the last edit, which makes a retry of it idempotent.
        source_signature: The inode, size and timestamps of the file that was copied.
        frame: Its source, if it is a frame of a video.
    """

    name: str
    file: str | None = None
    split: Annotated[str, Field(pattern=r"^\w+$")] = "train"
    image_id: int | None = None
    boxes: tuple[BoxLabel, ...] = ()
    rejected: tuple[BoxLabel, ...] = ()
    predicted: tuple[BoxLabel, ...] | None = None
    predicted_threshold: FiniteFloat | None = None
    confirmed: bool = False
    reviewed: bool = False
    edited: float = 0
    revision: int = 0
    last_edit_id: Identifier | None = None
    source_signature: str | None = None
    frame: VideoFrame | None = None

    @property
    def state(self) -> ImageState:
        if self.confirmed:
            return "confirmed"
        if self.predicted is not None:
            return "model"
        return "draft" if self.boxes or self.rejected else "new"

    def is_undecided(self, label: BoxLabel) -> bool:
        """Whether no person has yet boxed or rejected the object that a model's `label` is on."""
        return not any(map(label.is_duplicate_of, self.boxes)) and all(
            label.compute_iou(box) <= _REJECTED_IOU for box in self.rejected
        )

    def remap_classes(self, class_id_map: Mapping[int, int]) -> "ImageRecord":
        predicted = self.predicted and remap_label_classes(self.predicted, class_id_map)
        return self.model_copy(
            update={"boxes": remap_label_classes(self.boxes, class_id_map), "predicted": predicted}
        )

    @property
    def labels(self) -> list[BoxLabel]:
        """A person's boxes and, until they confirm the image, the model's on the other objects."""
        predicted = () if self.confirmed else self.predicted or ()
        return [*self.boxes, *filter(self.is_undecided, predicted)]


def remap_label_classes(labels: Iterable[BoxLabel], class_id_map: Mapping[int, int]) -> tuple[BoxLabel, ...]:
    """Replace merged classes, and leave out the boxes of removed classes."""
    remapped = []
    for label in labels:
        class_id = class_id_map.get(label.category)
        if class_id == label.category:
            remapped.append(label)
        elif class_id is not None:
            remapped.append(label.model_copy(update={"category": class_id}))
    return tuple(remapped)


def group_frames(images: Iterable[ImageRecord]) -> dict[VideoFrame, str]:
    """Return a group name for each video frame. Frames up to a second apart, and chains of them, share one.

    Cross-validation keeps a group in one fold, since neighbouring frames would inflate the score.
    """
    frames = [image.frame for image in images if image.frame is not None]
    groups: dict[VideoFrame, str] = {}
    previous = None
    for frame in sorted(frames, key=lambda frame: (frame.video_id, frame.index)):
        is_same_video = previous is not None and previous.video_id == frame.video_id
        if previous and is_same_video and frame.seconds - previous.seconds <= _MAX_GROUP_GAP_SECONDS:
            groups[frame] = groups[previous]
        else:
            groups[frame] = f"{frame.video_id}-{frame.index}"
        previous = frame
    return groups


def read_manifest(directory: Path) -> ProjectManifest:
    return _read_document(directory / MANIFEST_NAME, ProjectManifest)


def read_image_records(directory: Path) -> Iterator[tuple[str, ImageRecord]]:
    """Yield each stored image with its id, which is the name of its label file."""
    image_directory = directory.resolve() / IMAGES_DIRECTORY
    for file in (directory / LABELS_DIRECTORY).glob("[!.]*.json"):
        image = _read_document(file, ImageRecord)
        if not image.file or not (image_directory / image.file).resolve().is_relative_to(image_directory):
            raise InputError(
                f"{file}: 'file' must name an image inside {image_directory}. Correct or remove it."
            )
        yield file.stem, image


def is_in_dataset(image: ImageRecord, class_id_map: Mapping[int, int]) -> bool:
    """Return whether an image is confirmed, or model-labelled with a box.

    A model that detects nothing is no evidence of background, so such an image needs confirmation.
    """
    if image.state == "model":
        return any(label.category in class_id_map for label in image.labels)
    return image.confirmed


def read_project(directory: Path) -> dict[str, AnnotationSet]:
    """Read the confirmed and the model-labelled images."""
    images = [image for _, image in read_image_records(directory)]
    manifest = read_manifest(directory)  # Last, so that it has every class of a project that is being edited.
    return build_annotation_sets(directory, manifest, images)


def build_annotation_sets(
    directory: Path, manifest: ProjectManifest, images: Iterable[ImageRecord]
) -> dict[str, AnnotationSet]:
    """Return the splits of the `images` that are in the dataset. Among a model's boxes, a person's score 1."""
    names, class_id_map = manifest.names, manifest.class_id_map
    images = [image for image in images if is_in_dataset(image, class_id_map)]
    if not images:
        raise InputError(f"{directory} has no confirmed images yet. Confirm some in `cascade-hqp teach`.")
    classes = {name: id_ for id_, name in names.items()}
    has_model_labels = not all(image.confirmed for image in images)
    user_box_score = 1.0 if has_model_labels else math.nan
    groups = group_frames(images)
    unused_ids = count(max(image.image_id or 0 for image in images) + 1)
    splits: dict[str, AnnotationSet] = {}
    for image in sorted(images, key=lambda image: image.name):
        boxes = [
            BoxAnnotation(
                label.xyxy,
                names[label.category],
                label.iscrowd,
                label.difficult,
                score=user_box_score if label.score is None else label.score,
            )
            for label in image.remap_classes(class_id_map).labels
        ]
        split = splits.setdefault(image.split, AnnotationSet(directory, [], classes, "xyxy"))
        image_id = next(unused_ids) if image.image_id is None else image.image_id
        split.annotations.append(
            ImageAnnotation(
                directory / IMAGES_DIRECTORY / str(image.file),
                boxes,
                image_id=image_id,
                is_model_labelled=not image.confirmed if has_model_labels else None,
                group=groups[image.frame] if image.frame else None,
            )
        )
    return splits


def _read_document[R: FrozenModel](file: Path, record_type: type[R]) -> R:
    try:
        return record_type.model_validate_json(file.read_bytes())
    except ValidationError as error:
        first_error = error.errors()[0]
        location = "".join(f"{part}: " for part in first_error["loc"])
        raise InputError(
            f"{file}: {location}{first_error['msg']}. Correct the file or restore it from a backup. "
            "If a newer cascade-hqp wrote it, upgrade."
        ) from error
