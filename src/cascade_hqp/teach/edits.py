"""A user's change to the labels of one image."""

import time
from collections.abc import Container, Iterable

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import BoxLabel, FrozenModel, Identifier, ImageRecord
from cascade_hqp.web.application import ConflictError

MAX_BOXES = 5000


class Edit(FrozenModel):
    """A change to single boxes and flags.

    Attributes:
        id: Unique to the edit, and the same in each retry of it.
        base_revision: The image's revision that the edit is based on. None applies it to any revision.
        put: Boxes to add, or to replace those with the same id.
        remove: The ids of boxes to delete.
        reject: Boxes that must not be suggested again.
        restore: The ids of rejected boxes that may be suggested again.
    """

    id: Identifier | None = None
    base_revision: int | None = None
    put: tuple[BoxLabel, ...] = ()
    remove: tuple[str, ...] = ()
    reject: tuple[BoxLabel, ...] = ()
    restore: tuple[str, ...] = ()
    confirmed: bool | None = None
    reviewed: bool | None = None


def apply_edit(
    image: ImageRecord, edit: Edit, size: tuple[int, int], class_ids: Container[int]
) -> ImageRecord:
    """Return the next revision of `image`, whose width and height are `size`.

    Raises:
        ConflictError: If `edit.base_revision` is not the current revision.
        InputError: If a box is outside the image, or its class is not in `class_ids`.
    """
    if edit.base_revision not in (None, image.revision):
        raise ConflictError(
            f"{image.name} was changed in another tab: the edit is based on revision {edit.base_revision}, "
            f"and the saved revision is {image.revision}."
        )
    validated_boxes = [_validate_box(box, size, class_ids) for box in edit.put]
    boxes = _update_boxes(image.boxes, validated_boxes, edit.remove)
    rejected = _update_boxes(image.rejected, edit.reject, edit.restore)
    if max(len(boxes), len(rejected)) > MAX_BOXES:
        raise InputError(f"An image can have {MAX_BOXES:,} boxes. Cut this one into tiles.")
    changes = edit.model_dump(include={"confirmed", "reviewed"}, exclude_none=True)
    changes |= {"boxes": boxes, "rejected": rejected}
    changes |= {"edited": time.time(), "revision": image.revision + 1, "last_edit_id": edit.id}
    return image.model_copy(update=changes)


def _validate_box(box: BoxLabel, size: tuple[int, int], class_ids: Container[int]) -> BoxLabel:
    if box.category not in class_ids:
        raise InputError(f"The project has no class with the id {box.category}. Reload the page.")
    width, height = size
    limits = zip(box.xyxy, (width, height, width, height), strict=True)
    left, top, right, bottom = (round(min(max(value, 0.0), limit), 2) for value, limit in limits)
    if right <= left or bottom <= top:
        raise InputError(f"The box {list(box.xyxy)} has no area inside the {width} x {height} image.")
    return box.model_copy(update={"xyxy": (left, top, right, bottom), "score": None})


def _update_boxes(
    boxes: Iterable[BoxLabel], put: Iterable[BoxLabel], remove: Iterable[str]
) -> tuple[BoxLabel, ...]:
    boxes_by_id = {box.id: box for box in (*boxes, *put)}
    removed_ids = set(remove)
    return tuple(box for box in boxes_by_id.values() if box.id not in removed_ids)
