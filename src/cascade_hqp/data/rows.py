"""The cells of a synthesised row."""

import io
from collections.abc import Mapping
from typing import Any

from PIL import Image
from torch import Tensor

from cascade_hqp.structures.boxes import xyxy_to_xywh

Row = dict[str, Any]


def create_image_cells(image: Image.Image, image_id: int, quality: int) -> Row:
    """Return the cells that hold a new image, as a JPEG."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    name = f"{image_id:08d}.jpg"
    cell = {"bytes": buffer.getvalue(), "path": name}
    return {"image": cell, "file_name": name, "width": image.width, "height": image.height}


def create_objects_cell(
    boxes_xyxy: Tensor, labels: Tensor, scores: Tensor | None = None, doubtful: Tensor | None = None
) -> Mapping[str, Any]:
    """Return the `objects` cell. Pseudo-labels have `scores`, and `doubtful` marks their ignore regions."""
    boxes = xyxy_to_xywh(boxes_xyxy)
    cell = {
        "bbox": boxes.tolist(),
        "category": labels.tolist(),
        "area": boxes[:, 2:].prod(dim=1).tolist(),
        # The in-memory form of an ignore region. `write_shard` moves these boxes out of `objects`.
        "iscrowd": [False] * len(boxes) if doubtful is None else doubtful.tolist(),
        "difficult": [False] * len(boxes),
    }
    return cell if scores is None else {**cell, "score": scores.tolist()}


def has_labels(row: Row) -> bool:
    return not all(row["objects"]["iscrowd"])
