"""The base class of detectors that run another detector on crops."""

from __future__ import annotations

from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

from cascade_hqp.detector.base import Detector
from cascade_hqp.io.images import ImageSource, LoadedImage, load_image
from cascade_hqp.structures.detections import Detections

if TYPE_CHECKING:
    import torch

    from cascade_hqp.core.devices import Device


class DetectorWrapper(Detector):
    """Runs `detector` on crops of each image. It has that detector's classes, name and thresholds."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.class_names = detector.class_names
        self.phrases = detector.phrases
        self.name = detector.name
        self.requires_torch = detector.requires_torch
        self.score_threshold = detector.score_threshold
        self.saved_threshold = detector.saved_threshold

    @classmethod
    def from_pretrained(
        cls, name: str | PathLike[str] | None = None, device: Device | None = None, **options: Any
    ) -> Self:
        """Wrap what `Detector.from_pretrained` loads, with the default settings."""
        return cls(Detector.from_pretrained(name, device, **options))

    @cached_property
    def device(self) -> torch.device:
        return self.detector.device

    @property
    def category_ids(self) -> list[int]:
        return self.detector.category_ids

    def load_input(self, source: ImageSource) -> LoadedImage:
        """Open an image at full size, since the crops need its full resolution."""
        if isinstance(source, LoadedImage):
            return source
        image = load_image(source)
        return LoadedImage(image, *image.size)

    def confident(self, detections: Detections, threshold: float | None = None) -> Detections:
        return self.detector.confident(detections, self.resolve_threshold(threshold))
