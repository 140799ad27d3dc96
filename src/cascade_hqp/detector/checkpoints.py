"""Loading of the detectors that run in PyTorch."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING

from cascade_hqp.core.devices import Device, resolve_device
from cascade_hqp.core.errors import InputError, translate_model_errors
from cascade_hqp.core.phrases import ClassSpec
from cascade_hqp.detector.base import Detector
from cascade_hqp.detector.hqp import HqpDetector
from cascade_hqp.detector.migration import NetworkOnlyExport
from cascade_hqp.detector.onnx import is_exported
from cascade_hqp.detector.open_vocabulary.detector import DEFAULT_MODEL, THRESHOLDS, OpenVocabularyDetector
from cascade_hqp.model.base_configuration import DetectorConfig
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor


def load_torch_detector(
    name: str | PathLike[str],
    location: str,
    device: Device | None,
    *,
    classes: ClassSpec | None,
    use_sam: bool | None,
    dtype: torch.dtype | None,
    max_detections: int,
) -> Detector:
    """Load the directory or Hub model `location`. Error messages call it `name`."""
    path = Path(location)
    config = load_config(location)
    _validate_model_type(name, config, classes)

    detector: Detector
    if classes is not None:
        detector = OpenVocabularyDetector(
            location, classes, device=device, dtype=dtype, max_detections=max_detections
        )
    elif is_exported(path):
        network = NetworkOnlyExport(path)
        detector = HqpDetector(
            network, network.image_processor, dtype=torch.float32, max_detections=max_detections
        )
    else:
        model, image_processor = _load_checkpoint(location)
        detector = Detector(
            model.to(resolve_device(device)), image_processor, dtype=dtype, max_detections=max_detections
        )
    if use_sam is not None and isinstance(detector, HqpDetector):
        detector.image_processor = _switch_sam(name, config, detector.image_processor, use_sam)
    return detector


def _switch_sam(
    name: object, config: Any, processor: CascadeHqpImageProcessor, use_sam: bool
) -> CascadeHqpImageProcessor:
    # The nano model and learned anchors take no proposals.
    if getattr(config, "anchors", None) != "proposals":
        return processor
    if use_sam:
        return processor.with_settings(use_sam=True)
    if not config.proposal_head and processor.use_sam:
        raise InputError(
            f"'{name}' has no proposal head, so it needs SAM. A model that `train` makes by default has one. "
            "To add one to this model, train it further with --init and --set proposal_head=true."
        )
    return processor.with_settings(use_sam=False, sam_refinement=False)


def load_config(name: str) -> Any:
    with translate_model_errors(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def _validate_model_type(name: object, config: Any, classes: ClassSpec | None) -> None:
    if config.model_type in THRESHOLDS:
        if classes is None:
            raise InputError(
                f"'{name}' is an open-vocabulary model. Name the classes to look for, as in --classes cat,dog."
            )
    elif type(config) not in MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise InputError(
            f"'{name}' is a {config.model_type} model. "
            "Choose an object detector, or Grounding DINO, OWL-ViT or OWLv2 with classes to look for."
        )
    elif classes is not None:
        raise create_fixed_classes_error(name)


def create_fixed_classes_error(name: object) -> InputError:
    return InputError(
        f"'{name}' finds only the classes that it was trained on. "
        f"Leave the classes out, or choose an open-vocabulary model such as {DEFAULT_MODEL}."
    )


def _load_checkpoint(name: str) -> tuple[Any, Any]:
    with translate_model_errors(name):
        # Otherwise `train()` on a GPU fetches compiled kernels from the Hub, and fails offline.
        model, loading_info = AutoModelForObjectDetection.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, use_kernels=False, output_loading_info=True
        )
        if isinstance(model.config, DetectorConfig):
            image_processor = CascadeHqpImageProcessor.from_pretrained(name)
        else:
            image_processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    missing_keys = sorted(loading_info["missing_keys"])
    if missing_keys:
        raise InputError(
            f"The model '{name}' lacks {len(missing_keys)} of a detector's weights, such as {missing_keys[0]}, "
            "so its boxes would be random. Choose a checkpoint that was trained for object detection."
        )
    return model, image_processor
