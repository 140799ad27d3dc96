"""Running exported files in ONNX Runtime. This package imports neither PyTorch nor Transformers."""

from cascade_hqp.detector.onnx.detector import ONNX_FILE_NAME, OnnxDetector, is_exported
from cascade_hqp.detector.onnx.metadata import FORMAT_VERSION, MIN_SCORE_NAME, TOP_K_NAME, ExportMetadata

__all__ = [
    "FORMAT_VERSION",
    "MIN_SCORE_NAME",
    "ONNX_FILE_NAME",
    "TOP_K_NAME",
    "ExportMetadata",
    "OnnxDetector",
    "is_exported",
]
