"""A checkpoint as one ONNX file."""

from cascade_hqp.export.exporter import export_onnx

__all__ = ["export_onnx"]
