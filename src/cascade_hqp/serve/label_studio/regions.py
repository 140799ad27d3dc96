"""Detections as Label Studio's regions."""

import secrets
from collections.abc import Sequence
from typing import Any

from cascade_hqp.detector import Prediction
from cascade_hqp.serve.label_studio.config import BoxControl


def format_regions(prediction: Prediction, controls: Sequence[BoxControl]) -> list[dict[str, Any]]:
    """Return the result entries of one image. A detection goes to the first control that has its class.

    Coordinates are percentages of the upright image, since browsers apply the EXIF orientation.
    """
    width = prediction.loaded_image.width
    height = prediction.loaded_image.height
    entries = []
    arrays = prediction.arrays
    rows = zip(prediction.names, arrays.scores.tolist(), arrays.boxes_xyxy.tolist(), strict=True)
    for class_name, score, box_xyxy in rows:
        control = next((control for control in controls if class_name in control.labels), None)
        if control is None:
            continue
        geometry = _convert_to_percentages(box_xyxy, width, height)
        labels = [control.labels[class_name]]
        region = {
            "id": secrets.token_hex(5),
            "to_name": control.image_name,
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "score": score,
        }
        labels_type = "rectanglelabels"
        if control.rectangle_name is not None:  # The shape and its labels are two entries with one id.
            labels_type = "labels"
            entries.append(
                region | {"from_name": control.rectangle_name, "type": "rectangle", "value": geometry}
            )
        value = geometry | {labels_type: labels}
        entries.append(region | {"from_name": control.name, "type": labels_type, "value": value})
    return entries


def _convert_to_percentages(box_xyxy: Sequence[float], width: int, height: int) -> dict[str, Any]:
    """Return a region's geometry, clipped to the range from 0 to 100 that Label Studio validates."""
    sizes = (width, height, width, height)
    left, top, right, bottom = (
        min(max(100 * coordinate / size, 0), 100) for coordinate, size in zip(box_xyxy, sizes, strict=True)
    )
    return {"x": left, "y": top, "width": right - left, "height": bottom - top, "rotation": 0}
