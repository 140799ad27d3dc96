"""Run a frozen detector on one view of an image and record its queries' trajectories."""

from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor
from transformers.models.detr.modeling_detr import DetrObjectDetectionOutput

from cascade_hqp.core.devices import autocast
from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.base import reject_proposals
from cascade_hqp.detector.cqtr import crowded_images
from cascade_hqp.detector.cqtr.families import LayerOutputs, ModelInputs, get_family, use_eval_mode
from cascade_hqp.detector.cqtr.settings import CqtrSettings
from cascade_hqp.detector.cqtr.trajectories import TRAJECTORY_LAYER_COUNT, Trajectories, ViewTrace
from cascade_hqp.detector.cqtr.zoom import compute_query_priorities
from cascade_hqp.detector.transformers_detector import TransformersDetector
from cascade_hqp.structures.boxes import cxcywh_to_xyxy
from cascade_hqp.structures.detections import Detections, Proposals
from cascade_hqp.structures.views import View


class Tracer:
    """CQTR's interface to one kind of detector. This base class handles the DETRs of Transformers."""

    view_scale = 0.75

    def __init__(self, detector: TransformersDetector) -> None:
        self.detector = detector
        self.family = get_family(detector.model)
        self.input_constraints = self.family.get_input_constraints(detector.model.config)

    def adapt_settings(self, settings: CqtrSettings, native: ViewTrace) -> CqtrSettings:
        """Return `settings` as they apply to this detector on the image of `native`."""
        if settings.zoom and self.is_crowded(native):
            return crowded_images.adapt_settings(settings)
        return settings

    def get_proposals(self, image: Image.Image, input_proposals: Proposals | None) -> Proposals | None:
        """Return the proposals that every view of `image` shares."""
        reject_proposals(None if input_proposals is None else [input_proposals])
        return None

    def trace_native_view(self, image: Image.Image, proposals: Proposals | None = None) -> ViewTrace:
        """Trace the whole image, at the size that the processor gives it."""
        view = View((0, 0, *image.size), image.size)
        inputs = self._prepare_inputs(image, view, proposals, None)
        height, width = inputs["pixel_values"].shape[-2:]
        return self._trace_inputs(replace(view, size=(width, height)), inputs)

    def trace_view(self, image: Image.Image, view: View, proposals: Proposals | None = None) -> ViewTrace:
        """Trace `view`. The result is in pixels of `image`, like `proposals`."""
        size = {"width": view.size[0], "height": view.size[1]}
        return self._trace_inputs(view, self._prepare_inputs(image, view, proposals, size))

    def compute_zoom_priorities(self, native: ViewTrace) -> tuple[Tensor, Tensor]:
        """Return the candidate boxes for zooming, and the expected number of additional objects for each."""
        return native.trajectories.boxes_xyxy[-1], compute_query_priorities(native.trajectories, native.view)

    def is_crowded(self, native: ViewTrace) -> bool:
        return crowded_images.is_crowded(native)

    def suppress_duplicates(self, merged: Detections) -> Detections:
        """Return the merged views' detections under the plain detector's rules for duplicates."""
        return merged

    def refine_detections(self, image: Image.Image, detections: Detections) -> Detections:
        """Apply the plain detector's last step."""
        return detections

    @torch.no_grad()
    def run_model(self, inputs: ModelInputs) -> LayerOutputs:
        """Return every layer's logits and boxes for a batch of one, as float32 on the CPU."""
        model = self.detector.model
        inputs = {name: values.to(model.device) for name, values in inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        with autocast(model.device, self.detector.dtype), use_eval_mode(model):
            logits, boxes = self.family.read_layers(model, inputs)
        return logits[0].float().cpu(), boxes[0].float().cpu()

    def _prepare_inputs(
        self, image: Image.Image, view: View, proposals: Proposals | None, size: dict[str, int] | None
    ) -> ModelInputs:
        options = {"size": size, "do_resize": True} if size else {}
        crop = self.detector.load_input(view.crop_image(image)).image
        return self.detector.preprocess(crop, do_pad=False, **options)

    def _trace_inputs(self, view: View, inputs: ModelInputs) -> ViewTrace:
        logits, boxes = self.run_model(inputs)
        if not (logits.isfinite().all() and boxes.isfinite().all()):
            raise InputError("The model's outputs are NaN or infinite. Check its weights, or use float32.")
        logits = logits[-TRAJECTORY_LAYER_COUNT:]
        boxes = boxes[-TRAJECTORY_LAYER_COUNT:].clamp(min=0)
        scores = logits.softmax(-1)[..., :-1] if self.family.uses_softmax else logits.sigmoid()
        outputs = DetrObjectDetectionOutput(logits=logits[-1:], pred_boxes=boxes[-1:])
        (detections,) = self.detector.post_process(outputs, [(1, 1)])
        return ViewTrace(
            view,
            Trajectories(view.denormalize_boxes(cxcywh_to_xyxy(boxes)), scores),
            detections.with_boxes(view.denormalize_boxes(detections.boxes_xyxy)),
        )
