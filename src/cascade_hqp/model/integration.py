"""Makes the Auto classes and `pipeline("object-detection")` support our models. Other models are unaffected."""

from typing import Any

import torch
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForObjectDetection,
    ObjectDetectionPipeline,
)
from transformers.image_utils import load_image
from transformers.pipelines import PIPELINE_REGISTRY

from cascade_hqp.core.devices import get_fastest_dtype
from cascade_hqp.model.base_configuration import DetectorConfig
from cascade_hqp.model.base_model import CascadeHqpModel
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.inference import detect_objects, load_inference_input
from cascade_hqp.model.modeling import CascadeHqpForObjectDetection
from cascade_hqp.model.nano.configuration import CascadeHqpNanoConfig
from cascade_hqp.model.nano.modeling import CascadeHqpNanoForObjectDetection
from cascade_hqp.model.network.backbone import ATTENTION_NAME, compute_backbone_attention
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor


class DetectionPipeline(ObjectDetectionPipeline):
    """Runs the image processor on whole batches, so that sizes can differ and SAM shares the model's device."""

    _load_video_processor = False

    @property
    def _has_cascade_hqp_model(self) -> bool:
        return isinstance(self.model.config, DetectorConfig)

    def check_model_type(self, supported_models: Any) -> None:
        if not self._has_cascade_hqp_model:
            super().check_model_type(supported_models)

    def _sanitize_parameters(self, **options: Any) -> Any:
        preprocess_options, forward_options, postprocess_options = super()._sanitize_parameters(**options)
        if self._has_cascade_hqp_model and "threshold" in options:
            forward_options = forward_options | {"threshold": options["threshold"]}
        return preprocess_options, forward_options, postprocess_options

    def preprocess(self, image: Any, timeout: float | None = None) -> Any:
        if not self._has_cascade_hqp_model:
            return super().preprocess(image, timeout=timeout)
        if isinstance(image, str) and image.startswith(("http://", "https://", "data:image/")):
            image = load_image(image, timeout=timeout)
        return {"image": load_inference_input(self.model, self.image_processor, image)}

    def _forward(self, model_inputs: Any, threshold: float | None = None) -> Any:
        if not self._has_cascade_hqp_model:
            return super()._forward(model_inputs)
        images = model_inputs["image"]
        processor = self.image_processor.to(self.device)
        # A model that was loaded in half precision runs in that dtype.
        dtype = get_fastest_dtype(self.device) if self.model.dtype == torch.float32 else self.model.dtype
        min_score = self.model.config.score_threshold if threshold is None else threshold
        is_batch = isinstance(images, list)
        detections = detect_objects(
            self.model, processor, images if is_batch else [images], dtype=dtype, min_score=min_score
        )
        return {"detections": detections if is_batch else detections[0]}

    def postprocess(self, model_outputs: Any, **options: Any) -> list[dict[str, Any]]:
        if not self._has_cascade_hqp_model:
            return super().postprocess(model_outputs, **options)
        config, detections = self.model.config, model_outputs["detections"]
        detections = self.image_processor.filter_by_score(
            detections, options.get("threshold", config.score_threshold)
        )
        return [
            {"score": score, "label": config.id2label[label], "box": self._get_bounding_box(box.round())}
            for score, label, box in zip(
                detections.scores.tolist(), detections.labels.tolist(), detections.boxes_xyxy, strict=True
            )
        ]


def register_auto_classes() -> None:
    AttentionInterface.register(ATTENTION_NAME, compute_backbone_attention)
    AutoConfig.register(CascadeHqpConfig.model_type, CascadeHqpConfig, exist_ok=True)
    AutoModel.register(CascadeHqpConfig, CascadeHqpModel, exist_ok=True)
    AutoModelForObjectDetection.register(CascadeHqpConfig, CascadeHqpForObjectDetection, exist_ok=True)
    AutoConfig.register(CascadeHqpNanoConfig.model_type, CascadeHqpNanoConfig, exist_ok=True)
    for auto_class in (AutoModel, AutoModelForObjectDetection):
        auto_class.register(CascadeHqpNanoConfig, CascadeHqpNanoForObjectDetection, exist_ok=True)
    for config_class in (CascadeHqpConfig, CascadeHqpNanoConfig):
        AutoImageProcessor.register(
            config_class, image_processor_classes={"torchvision": CascadeHqpImageProcessor}, exist_ok=True
        )
    PIPELINE_REGISTRY.supported_tasks["object-detection"]["impl"] = DetectionPipeline
