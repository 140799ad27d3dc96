"""A detector as an auto-annotation function for CVAT's SDK and command line."""

from typing import Any

from PIL import Image

from cascade_hqp.core.errors import require_extra
from cascade_hqp.core.phrases import ClassSpec
from cascade_hqp.detector import Detector

with require_extra("cvat", "Auto-annotation in CVAT"):
    from cvat_sdk import auto_annotation


class CvatFunction:
    """Implements `cvat_sdk.auto_annotation.DetectionFunction`, with a rectangle label for each class."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        # CVAT matches labels by name, and some checkpoints repeat a placeholder name such as "N/A".
        self._label_ids = {name: index for index, name in enumerate(dict.fromkeys(detector.class_names))}
        labels = [
            auto_annotation.label_spec(name, label_id, type="rectangle")
            for name, label_id in self._label_ids.items()
        ]
        self.spec = auto_annotation.DetectionFunctionSpec(labels=labels)

    def detect(self, context: auto_annotation.DetectionFunctionContext, image: Image.Image) -> list[Any]:
        """Return rectangles in pixels of the upright image, which is what CVAT displays."""
        (prediction,) = self._detector.predict(image, context.conf_threshold)
        arrays = prediction.arrays
        rows = zip(prediction.names, arrays.boxes_xyxy.tolist(), arrays.scores.tolist(), strict=True)
        return [
            auto_annotation.rectangle(self._label_ids[name], box_xyxy, score=score)
            for name, box_xyxy, score in rows
        ]


def create(
    model: str | None = None,
    device: str | None = None,
    classes: ClassSpec | None = None,
    use_sam: bool | None = None,
) -> CvatFunction:
    """Load a model as `Detector.from_pretrained` does. `cvat-cli --function-module` requires this name."""
    return CvatFunction(Detector.from_pretrained(model, device, classes=classes, use_sam=use_sam))
