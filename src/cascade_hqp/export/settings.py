"""The options of `export`."""

from dataclasses import dataclass
from typing import Literal

from cascade_hqp.core.errors import InputError
from cascade_hqp.processing.resizing import MIN_INPUT_SIZE

MAX_IMAGE_SIZE = 4096
Layout = Literal["default", "yolo"]


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """The keyword arguments of `export_onnx` that determine the graph."""

    layout: Layout = "default"
    int8: bool = False
    float16: bool = False
    image_size: int | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.layout not in ("default", "yolo"):
            raise InputError(f"The layout must be 'default' or 'yolo', got {self.layout!r}.")
        if self.int8 and self.float16:
            raise InputError("--int8 and --float16 exclude each other. Pass one of them.")
        if self.image_size is not None and not MIN_INPUT_SIZE <= self.image_size <= MAX_IMAGE_SIZE:
            raise InputError(
                f"The image size must be at least {MIN_INPUT_SIZE} and at most {MAX_IMAGE_SIZE} pixels, "
                f"got {self.image_size}."
            )
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise InputError(f"The threshold must be from 0 to 1, got {self.threshold}.")
