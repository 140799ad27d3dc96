"""Support for exports of format 1. Unlike `model.migration`, it needs ONNX Runtime sessions from this layer."""

from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from cascade_hqp.core.errors import translate_model_errors
from cascade_hqp.detector.onnx import ONNX_FILE_NAME
from cascade_hqp.detector.onnx.session import open_session
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor


class NetworkOnlyExport:
    """An export of format 1, with a model's interface. Its graph has no preprocessing or postprocessing."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, directory: Path) -> None:
        with translate_model_errors(directory):
            self.config = CascadeHqpConfig.from_pretrained(directory, name_or_path=str(directory))
            self.image_processor = CascadeHqpImageProcessor.from_pretrained(directory)
        self._session = open_session(directory / ONNX_FILE_NAME, {})

    def eval(self) -> Self:
        return self

    def __call__(self, **inputs: Tensor) -> dict[str, Tensor]:
        feed = {node.name: inputs[node.name].numpy() for node in self._session.get_inputs()}
        output_names = [node.name for node in self._session.get_outputs()]
        outputs = self._session.run(output_names, feed)
        return dict(zip(output_names, map(torch.from_numpy, outputs), strict=True))
