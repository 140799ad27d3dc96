"""Running a detector over files, directories, videos and datasets, and saving its detections."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cascade_hqp.detector import Detector, Prediction
from cascade_hqp.io.sources import find_inputs

__all__ = ["Prediction", "find_inputs", "predict_files"]


def predict_files(detector: Detector, files: Iterable[Path], **options: Any) -> Iterator[Prediction]:
    """Yield a prediction for each image and video frame. `options` are those of `Detector.predict`."""
    return detector.predict(files, **options)
