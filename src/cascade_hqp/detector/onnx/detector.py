"""An exported file as a `Detector`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cascade_hqp.detector.base import Detector, reject_proposals
from cascade_hqp.detector.onnx.metadata import MIN_SCORE_NAME, TOP_K_NAME, ExportMetadata
from cascade_hqp.detector.onnx.session import open_session
from cascade_hqp.detector.onnx.yolo import YoloLayoutRunner
from cascade_hqp.io.images import ImageSource, LoadedImage
from cascade_hqp.processing.postprocessing import TOP_K, filter_by_score
from cascade_hqp.processing.resizing import load_for_input_size
from cascade_hqp.structures.boxes import scale_boxes
from cascade_hqp.structures.detections import Detections, Proposals

ONNX_FILE_NAME = "model.onnx"


class OnnxDetector(Detector):
    """A file of either layout that `export_onnx` wrote, or its directory, in ONNX Runtime.

    Args:
        device: As for `select_provider`.

    Attributes:
        metadata: The settings that the file stores.
        provider: The execution provider in use.
    """

    requires_torch = False

    def __init__(self, path: Path, device: object = "cpu", *, max_detections: int = TOP_K) -> None:
        file = path / ONNX_FILE_NAME if path.is_dir() else path
        self._top_k = max(max_detections, TOP_K)
        # A call returns every detection, and `confident` applies the threshold.
        constants: dict[str, np.ndarray] = {
            TOP_K_NAME: np.array([self._top_k], np.int64),
            MIN_SCORE_NAME: np.zeros(1, np.float32),
        }
        self._session = open_session(file, constants, device)
        self.provider: str = self._session.get_providers()[0]
        self.metadata = ExportMetadata.from_session(self._session, file)
        self.name = str(path)
        self.class_names = self.metadata.class_names
        self.score_threshold = self.metadata.score_threshold
        self.saved_threshold = self.metadata.score_threshold
        is_yolo = self.metadata.layout == "yolo"
        self._yolo_runner = YoloLayoutRunner(self._session, self.metadata, self._top_k) if is_yolo else None

    @property
    def category_ids(self) -> list[int]:
        return self.metadata.category_ids

    @property
    def detection_limit(self) -> int | None:
        return self._top_k

    def load_input(self, source: ImageSource) -> LoadedImage:
        input_size = self.metadata.image_size if self._yolo_runner else None
        return load_for_input_size(source, input_size, self.metadata.zoom)

    def confident(self, detections: Detections, threshold: float | None = None) -> Detections:
        return filter_by_score(
            detections, self.resolve_threshold(threshold), self.metadata.overlapping_classes
        )

    def detect(
        self, images: Sequence[LoadedImage], proposals: Sequence[Proposals] | None
    ) -> list[Detections]:
        reject_proposals(proposals)
        return [detections.to_tensors() for detections in self.detect_with_min_score(images, 0.0)]

    def detect_with_min_score(self, images: Sequence[LoadedImage], min_score: float) -> list[Detections]:
        if self._yolo_runner:
            return self._yolo_runner.detect_objects(images, min_score)
        return [self._run_default_layout(image) for image in images]

    def _run_default_layout(self, loaded_image: LoadedImage) -> Detections:
        image = loaded_image.image
        boxes, scores, labels = self._session.run(None, {"image": np.asarray(image)})
        boxes = scale_boxes(boxes, loaded_image.width / image.width, loaded_image.height / image.height)
        return Detections(boxes, scores, labels).clip_to_image(loaded_image.width, loaded_image.height)


def is_exported(path: Path) -> bool:
    """Whether `path` names an ONNX file, or a directory that has one and no checkpoint."""
    if path.is_dir():
        return (path / ONNX_FILE_NAME).is_file() and not any(path.glob("*.safetensors"))
    return path.suffix.lower() == ".onnx"
