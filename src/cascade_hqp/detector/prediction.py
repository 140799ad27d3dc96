"""What `Detector.predict` yields."""

from __future__ import annotations

import io
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from cascade_hqp.core.errors import require_extra
from cascade_hqp.drawing import draw_detections
from cascade_hqp.io.images import WORKING_SIZE, ImageSource, LoadedImage, load_image, load_reduced_image
from cascade_hqp.io.video import FrameTimestamp
from cascade_hqp.structures.box_arrays import DetectionArrays
from cascade_hqp.structures.detections import Detections
from cascade_hqp.structures.masks import Masks

if TYPE_CHECKING:
    from torch import Tensor

_THUMBNAIL_SIZE = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The objects found in one image or video frame, best first. Index it to keep some of them.

    Attributes:
        path: The image or video file, or None for an image that was in memory.
        frame: The frame's index and time, or None for an image.
        source: The input from which `loaded_image` was decoded.
        loaded_image: The detector's input, downscaled if the image is far larger than the detector needs.
        class_names: All of the detector's classes, which `labels` index.
        masks: Each object's mask, if `masks=True`.
    """

    path: Path | None
    frame: FrameTimestamp | None
    source: ImageSource
    loaded_image: LoadedImage
    _detections: Detections  # Of tensors or of arrays.
    class_names: list[str]
    masks: Masks | None = None

    @cached_property
    def detections(self) -> Detections:
        return self._detections.to_tensors()

    @property
    def arrays(self) -> DetectionArrays:
        """A NumPy copy of `detections`, which does not import PyTorch."""
        return DetectionArrays.concatenate([self._detections])

    @property
    def boxes_xyxy(self) -> Tensor:
        """`(N, 4)` corners in pixels of the upright, full-size image."""
        return self.detections.boxes_xyxy

    @property
    def scores(self) -> Tensor:
        return self.detections.scores

    @property
    def labels(self) -> Tensor:
        return self.detections.labels

    @property
    def names(self) -> list[str]:
        """The class name of each object."""
        return [self.class_names[label] for label in self._detections.labels.tolist()]

    @property
    def image(self) -> Image.Image:
        """The upright RGB image at full size."""
        is_full_size = self.loaded_image.image.size == (self.loaded_image.width, self.loaded_image.height)
        if isinstance(self.source, LoadedImage) and not is_full_size:
            return self.loaded_image.image.resize((self.loaded_image.width, self.loaded_image.height))
        return self.loaded_image.image if is_full_size else load_image(self.source)

    def counts(self) -> Counter[str]:
        """Return the number of objects of each class. A class that was not found counts 0."""
        return Counter(self.names)

    def crops(self) -> list[Image.Image]:
        """Return each object, cut from the full-size image."""
        image = self.image
        return [
            image.crop(_round_box_outward(box, image.size)) for box in self._detections.boxes_xyxy.tolist()
        ]

    def plot(self) -> Image.Image:
        """Return a copy of the image with the objects drawn on it."""
        return self._draw_detections(self.image)

    def to_supervision(self) -> Any:
        """Return the objects as `supervision.Detections`, for its annotators, zones and trackers."""
        with require_extra("supervision", "`to_supervision`"):
            import supervision
        arrays = self.arrays
        return supervision.Detections(
            xyxy=arrays.boxes_xyxy.astype(np.float32),
            mask=None if self.masks is None else self.masks.to_supervision(),
            confidence=arrays.scores.astype(np.float32),
            class_id=arrays.labels,
            data={"class_name": np.array(self.names, dtype=str)},
        )

    def format_summary(self) -> str:
        """Return the location and the class counts, such as `clip.mp4, frame 3: 2 cat, 1 dog`."""
        location = str(self.path or "image")
        if self.frame:
            location += f", frame {self.frame.index}"
        objects = ", ".join(f"{count} {name}" for name, count in self.counts().most_common())
        return f"{location}: {objects or 'nothing'}"

    def __len__(self) -> int:
        return len(self._detections)

    def __getitem__(self, index: Any) -> Self:
        index = index if isinstance(index, slice | list) else np.asarray(index)
        indices = np.arange(len(self))[index].reshape(-1).copy()  # Tensors reject negative strides.
        masks = None if self.masks is None else self.masks[indices]
        return replace(self, _detections=self._detections[indices], masks=masks)

    def __repr__(self) -> str:
        return f"<Prediction {self.format_summary()}>"

    def _repr_png_(self) -> bytes:
        thumbnail = load_working_image(self.source, self.loaded_image).image.copy()
        thumbnail.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        buffer = io.BytesIO()
        self._draw_detections(replace(self.loaded_image, image=thumbnail)).save(
            buffer, "PNG", compress_level=1
        )
        return buffer.getvalue()

    def _draw_detections(self, image: ImageSource) -> Image.Image:
        return draw_detections(image, self._detections, self.class_names, masks=self.masks)


def load_working_image(source: ImageSource, loaded_image: LoadedImage) -> LoadedImage:
    """Return the image for drawing and masks: `loaded_image`, unless it was decoded below the default resolution."""
    min_size = min(max(loaded_image.width, loaded_image.height), WORKING_SIZE)
    return loaded_image if max(loaded_image.image.size) >= min_size else load_reduced_image(source)


def _round_box_outward(box_xyxy: list[float], size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Round a box outward to at least one pixel, since an empty image can't be saved."""
    left = min(math.floor(box_xyxy[0]), size[0] - 1)
    top = min(math.floor(box_xyxy[1]), size[1] - 1)
    return left, top, max(math.ceil(box_xyxy[2]), left + 1), max(math.ceil(box_xyxy[3]), top + 1)
