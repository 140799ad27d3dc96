"""The metadata that `export` stores in an ONNX file."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

from cascade_hqp.core.errors import InputError

FORMAT_VERSION = 4
# Initializers of the default layout. Format 2 has no `min_score`.
TOP_K_NAME = "top_k"
MIN_SCORE_NAME = "min_score"


@dataclass(frozen=True)
class ExportMetadata:
    """Each field is one metadata entry, as JSON. Files before format 4 lack the fields that have defaults.

    Attributes:
        score_threshold: The default minimum score, on the scale of the file's scores.
        zoom: Above 1, images are tiled as by `CascadeHqpImageProcessor`.
        layout: `default` does its own resizing, tiling and NMS. `yolo` leaves them to the caller.
        image_size: The height and width of the yolo layout's input.
        size_divisor: The yolo layout's caller rounds the resized image's sides to multiples of this.
        logit_offset: The constant that was added to the checkpoint's logits.
    """

    class_names: list[str]
    category_ids: list[int]
    score_threshold: float
    nms_threshold: float
    overlapping_classes: list[list[int]] | None
    zoom: float
    format_version: int = FORMAT_VERSION
    layout: Literal["default", "yolo"] = "default"
    image_size: int | None = None
    size_divisor: int = 1
    nesting_penalty: float = 0.0
    logit_offset: float = 0.0

    def to_entries(self) -> dict[str, str]:
        return {name: json.dumps(value) for name, value in asdict(self).items()}

    @classmethod
    def from_session(cls, session: Any, file: Path) -> Self:
        entries = session.get_modelmeta().custom_metadata_map
        try:
            if json.loads(entries["format_version"]) <= FORMAT_VERSION:
                names = entries.keys() & {field.name for field in fields(cls)}
                return cls(**{name: json.loads(entries[name]) for name in names})
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{file} lacks the metadata that `export` writes. Export the checkpoint again. "
                "For an export of cascade-hqp 0.3.0 or earlier, give its directory."
            ) from error
        raise InputError(f"{file} comes from a newer cascade-hqp. Upgrade the package.")
