"""Selection and loading of the `Detector` subclass for a model or its name.

`detector.checkpoints` imports PyTorch, which takes seconds, so it is imported only for a model that needs it.
"""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cascade_hqp.core.errors import InputError
from cascade_hqp.core.phrases import ClassSpec
from cascade_hqp.detector.base import Detector
from cascade_hqp.detector.onnx import OnnxDetector, is_exported

if TYPE_CHECKING:
    from cascade_hqp.core.devices import Device

STARTER = "starter"


def get_detector_class(model: Any) -> Any:
    """Return the subclass of `Detector` for a loaded Transformers model."""
    import torch

    from cascade_hqp.detector.hqp import HqpDetector
    from cascade_hqp.detector.transformers_detector import TransformersDetector
    from cascade_hqp.model.base_configuration import DetectorConfig

    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"Detector takes a model and its image processor, not {model!r}. "
            "To load one by name, call Detector.from_pretrained."
        )
    return HqpDetector if isinstance(model.config, DetectorConfig) else TransformersDetector


def resolve_model_name(name: str | PathLike[str]) -> str:
    """Return the directory or Hub name to load. A model directory that is called `starter` takes precedence."""
    if name != STARTER or Path(STARTER, "config.json").exists():
        return str(name)
    from cascade_hqp.detector.pretrained import starter_checkpoint

    return str(starter_checkpoint())


def is_open_vocabulary(name: str | PathLike[str]) -> bool:
    """Return whether a model takes the classes to look for. Reads only its config."""
    if name == STARTER or is_exported(Path(name)):
        return False
    from cascade_hqp.detector.checkpoints import load_config
    from cascade_hqp.detector.open_vocabulary.detector import THRESHOLDS

    return load_config(str(name)).model_type in THRESHOLDS


def load_detector(
    name: str | PathLike[str] | None,
    device: Device | None,
    *,
    classes: ClassSpec | None,
    max_detections: int,
    **options: Any,
) -> Detector:
    """Implement `Detector.from_pretrained`. `options` apply only to models that run in PyTorch."""
    if not name and classes is not None:
        from cascade_hqp.detector.open_vocabulary.detector import DEFAULT_MODEL

        name = DEFAULT_MODEL
    name = name or STARTER
    location = resolve_model_name(name)
    path = Path(location)
    # An export of format 1 has a config.json, and needs the image processor.
    is_standalone_export = is_exported(path) and not (path / "config.json").exists()
    if is_standalone_export and classes is None:
        return OnnxDetector(path, device, max_detections=max_detections)

    from cascade_hqp.detector.checkpoints import create_fixed_classes_error, load_torch_detector

    if is_standalone_export:
        raise create_fixed_classes_error(name)
    return load_torch_detector(
        name, location, device, classes=classes, max_detections=max_detections, **options
    )
