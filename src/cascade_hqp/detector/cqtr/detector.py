"""A wrapper that runs a frozen detector on several views of each image."""

import os
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.base import Detector
from cascade_hqp.detector.cqtr.crowded_images import compute_view_weights
from cascade_hqp.detector.cqtr.families import get_family, use_eval_mode
from cascade_hqp.detector.cqtr.fusion import fuse_boxes, merge_with_nms
from cascade_hqp.detector.cqtr.hqp_tracer import HqpTracer
from cascade_hqp.detector.cqtr.planning import trace_views
from cascade_hqp.detector.cqtr.plotting import draw_trajectories
from cascade_hqp.detector.cqtr.reliability import reweight_by_evidence, suppress_conflicts
from cascade_hqp.detector.cqtr.routing import DEFAULT_ROUTE, CqtrCalibration
from cascade_hqp.detector.cqtr.settings import CALIBRATION_IMAGES, CqtrSettings
from cascade_hqp.detector.cqtr.tracer import Tracer
from cascade_hqp.detector.cqtr.trajectories import ViewCandidates, ViewTrace
from cascade_hqp.detector.hqp import HqpDetector
from cascade_hqp.detector.transformers_detector import TransformersDetector
from cascade_hqp.detector.wrapper import DetectorWrapper
from cascade_hqp.io.images import ImageSource, LoadedImage, load_image
from cascade_hqp.io.outputs import prepare_outputs
from cascade_hqp.proposals.settings import ProposalSettings
from cascade_hqp.structures.boxes import scale_boxes
from cascade_hqp.structures.detections import Detections, Proposals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Class names whose meaning a horizontal flip changes: left/right classes and single characters.
_FLIP_SENSITIVE_NAME = re.compile(r"(?i:(?<![a-z])(left|right))|Left|Right|^.$")


class CqtrDetector(DetectorWrapper):
    """Find more small objects with a frozen DETR-style detector. The model is not modified.

    Args:
        model: A `Detector` of our model, or of Transformers' DETR, Conditional DETR, DAB-DETR, Deformable
            DETR, RT-DETR, RT-DETRv2, D-FINE, DEIMv2 or RF-DETR. Or such a model itself.
        image_processor: The processor of a model that is not yet a `Detector`.
        settings: What to run. `CqtrSettings.paper()` is the paper's method.
        dtype: The precision of that model's matrix products, with the same default as `Detector`.
        **changes: Fields of `CqtrSettings` to change, such as `zoom=False`.

    Raises:
        InputError: If the model is of another kind, or a setting is out of range.
    """

    def __init__(
        self,
        model: Any,
        image_processor: Any = None,
        settings: CqtrSettings | None = None,
        *,
        dtype: torch.dtype | None = None,
        **changes: Any,
    ) -> None:
        get_family(model.model if isinstance(model, TransformersDetector) else model)
        if isinstance(model, Detector) != (image_processor is None):
            raise InputError("Pass a Detector and `settings=`, or a model and its image processor.")
        if not isinstance(model, Detector):
            with use_eval_mode(model):  # Restores the mode, which `Detector` changes permanently.
                model = Detector(model, image_processor, dtype=dtype)
        super().__init__(model)
        self.tracer = HqpTracer(model) if isinstance(model, HqpDetector) else Tracer(model)
        self.settings = replace(settings or CqtrSettings(), **changes)
        self.calibration: CqtrCalibration | None = None
        self._model_type = model.model.config.model_type

    @property
    def proposal_settings(self) -> ProposalSettings | None:
        return self.detector.proposal_settings

    def generate_proposals(self, images: Sequence[LoadedImage]) -> list[Proposals] | None:
        return self.detector.generate_proposals(images)

    @property
    def detection_limit(self) -> int | None:
        return self.settings.max_detections

    def detect(
        self, images: Sequence[LoadedImage], proposals: Sequence[Proposals] | None
    ) -> list[Detections]:
        return [
            self._detect_image(image, proposals[index] if proposals else None)
            for index, image in enumerate(images)
        ]

    def calibrate(self, images: Iterable[ImageSource]) -> CqtrCalibration:
        """Choose the correction from a seeded sample of up to 100 unlabelled images, and keep it."""
        sources = images if isinstance(images, Sequence) else list(images)
        if not sources or isinstance(sources, str | bytes):
            raise InputError("Calibration needs a list of images, at least one.")
        pairs = []
        for source in random.Random(0).sample(sources, min(len(sources), CALIBRATION_IMAGES)):
            native, *extras = map(self._get_candidates, self.trace_image(load_image(source)))
            pairs += [(extra, native.detections) for extra in extras]
        self.calibration = CqtrCalibration.from_views(pairs, self._model_type)
        return self.calibration

    def save_calibration(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the calibration as JSON."""
        if self.calibration is None:
            raise InputError("There is no calibration to save. Call `calibrate(images)` first.")
        prepare_outputs([Path(path)], inputs=[], overwrite=overwrite)
        self.calibration.save(Path(path))

    def load_calibration(self, path: str | os.PathLike[str]) -> CqtrCalibration:
        """Use a calibration that `save_calibration` wrote for this kind of model."""
        calibration = CqtrCalibration.load(Path(path))
        if calibration.model_type != self._model_type:
            raise InputError(
                f"{path} was made for a {calibration.model_type} model, not {self._model_type}. "
                "Calibrate this model and save the result under another name."
            )
        self.calibration = calibration
        return calibration

    def trace_image(self, image: Image.Image, proposals: Proposals | None = None) -> list[ViewTrace]:
        """Return every view of an upright RGB image with its trajectories, the native view first."""
        horizontal_flip = self.settings.mirror
        if horizontal_flip is None:
            horizontal_flip = not any(_FLIP_SENSITIVE_NAME.search(name) for name in self.class_names)
        proposals = self.tracer.get_proposals(image, proposals)
        return trace_views(self.tracer, image, proposals, self.settings, horizontal_flip=horizontal_flip)

    def merge_traces(self, traces: Sequence[ViewTrace]) -> Detections:
        """Correct the extra views of `trace_image`, and merge them with the native one."""
        native = traces[0]
        settings = self.tracer.adapt_settings(self.settings, native)
        merged = native.detections
        if len(traces) > 1:
            merged = self.tracer.suppress_duplicates(self._merge_views(traces, settings))
        return merged.clip_to_image(*native.view.window_size)[: settings.max_detections]

    def draw_trajectories(self, image: ImageSource, *, max_side: float = 0.15) -> "Figure":
        """Return a Matplotlib figure of the native view's queries, up to `max_side` of the image wide."""
        image = load_image(image)
        native = self.tracer.trace_native_view(image, self.tracer.get_proposals(image, None))
        return draw_trajectories(image, native.trajectories, max_side=max_side)

    def _detect_image(self, loaded_image: LoadedImage, proposals: Proposals | None) -> Detections:
        image = loaded_image.image  # May be downscaled from the original size, which the boxes refer to.
        scale_x = loaded_image.width / image.width
        scale_y = loaded_image.height / image.height
        if proposals is not None:
            proposals = proposals.with_boxes(
                scale_boxes(proposals.boxes_xyxy.float().cpu(), 1 / scale_x, 1 / scale_y)
            )
        detections = self.tracer.refine_detections(
            image, self.merge_traces(self.trace_image(image, proposals))
        )
        return detections.with_boxes(scale_boxes(detections.boxes_xyxy, scale_x, scale_y))

    def _merge_views(self, traces: Sequence[ViewTrace], settings: CqtrSettings) -> Detections:
        native_view = traces[0].view
        native, *extras = map(self._get_candidates, traces)
        view_detections = [
            native.detections,
            *(self._correct_scores(extra, native.detections) for extra in extras),
        ]
        views = [(trace.view, detections) for trace, detections in zip(traces, view_detections, strict=True)]
        if settings.fuse:
            is_crowded = settings.zoom and self.tracer.is_crowded(traces[0])
            weights = compute_view_weights(traces) if is_crowded else None
            return fuse_boxes(
                views,
                native_view.window_size,
                iou_threshold=settings.merge_iou,
                power=settings.vote_power,
                weights=weights,
            )
        max_magnification = max(view.magnification for view, _ in views if view.window == native_view.window)
        if native_view.magnification < min(max_magnification, settings.keep_native_above):
            views = views[1:]
        return merge_with_nms(views, native_view.window_size, iou_threshold=settings.merge_iou)

    def _get_candidates(self, trace: ViewTrace) -> ViewCandidates:
        # A softmax model reports only each query's top class. Fusion also uses the lower-ranked classes.
        includes_second_classes = self.tracer.family.uses_softmax and self.settings.fuse
        detections = (
            trace.trajectories.select_top_detections() if includes_second_classes else trace.detections
        )
        return trace.trajectories.attach_evidence(detections)

    def _correct_scores(self, extra: ViewCandidates, native: Detections) -> Detections:
        settings = self.settings
        correction = settings.correction
        if correction == "routed":
            correction = self.calibration.route if self.calibration else DEFAULT_ROUTE
        if correction == "trajectory":
            return reweight_by_evidence(extra, strength=settings.evidence_strength)
        if correction == "conflict":
            return suppress_conflicts(
                extra.detections, native, strength=settings.conflict_strength, floor=settings.conflict_floor
            )
        return extra.detections
