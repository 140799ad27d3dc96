"""The tracer for Cascade HQP-DETR, whose queries are proposals and which relies on NMS."""

import math
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor
from torchvision import ops

from cascade_hqp.detector.cqtr.families import ModelInputs, use_eval_mode
from cascade_hqp.detector.cqtr.settings import CqtrSettings
from cascade_hqp.detector.cqtr.tracer import Tracer
from cascade_hqp.detector.cqtr.trajectories import ViewTrace
from cascade_hqp.detector.cqtr.zoom import compute_small_box_weights
from cascade_hqp.processing.postprocessing import suppress_duplicates
from cascade_hqp.structures.boxes import scale_boxes
from cascade_hqp.structures.detections import Detections, Proposals
from cascade_hqp.structures.views import Size, View

# SAM proposes many low-scoring fragments of background, whose summed priority would select a window.
_MIN_SCORE = 0.05
_DUPLICATE_IOU = 0.5


class HqpTracer(Tracer):
    """Views of the whole image share its proposals, and a window adds its own to those that lie in it."""

    view_scale = 1.0

    def adapt_settings(self, settings: CqtrSettings, native: ViewTrace) -> CqtrSettings:
        tiles = self._get_tile_views(native.view.window_size)
        if len(tiles) == 1:
            return settings
        # A checkpoint that tiles was trained at the scale that suits its objects, so windows keep that scale.
        return replace(
            settings,
            rescale=False,
            shrink=False,
            view_scale=min(math.sqrt(math.prod(tiles[0].size) / math.prod(native.view.size)), 1),
            min_zoom=1,
            max_zoom=1,
            max_detections=max(settings.max_detections, len(native.detections)),
        )

    def get_proposals(self, image: Image.Image, input_proposals: Proposals | None) -> Proposals | None:
        return self._generate_proposals(image) if input_proposals is None else input_proposals

    def trace_native_view(self, image: Image.Image, proposals: Proposals | None = None) -> ViewTrace:
        """For a checkpoint that tiles, the native view represents all tiles, at their magnification."""
        native = super().trace_native_view(image, proposals)
        tiles = self._get_tile_views(image.size)
        if len(tiles) == 1:
            return native
        with use_eval_mode(self.detector.model):
            (detections,) = self.detector(image, None if proposals is None else [proposals])
        width, height = (math.ceil(side * tiles[0].magnification) for side in image.size)
        return native._replace(view=replace(native.view, size=(width, height)), detections=detections)

    def compute_zoom_priorities(self, native: ViewTrace) -> tuple[Tensor, Tensor]:
        detections = native.detections[native.detections.scores >= _MIN_SCORE]
        detections = detections[ops.nms(detections.boxes_xyxy, detections.scores, _DUPLICATE_IOU)]
        return detections.boxes_xyxy, detections.scores * compute_small_box_weights(
            detections.boxes_xyxy, native.view
        )

    def is_crowded(self, native: ViewTrace) -> bool:
        return False  # Many queries converge on one object, so occupancy is not informative.

    def suppress_duplicates(self, merged: Detections) -> Detections:
        processor = self.detector.image_processor
        # Each view's boxes already have the containment penalty.
        return suppress_duplicates(merged, processor.nms_threshold, 0, processor.overlapping_classes)

    def refine_detections(self, image: Image.Image, detections: Detections) -> Detections:
        return self.detector.image_processor.refine_detections(image, detections)

    def _get_tile_views(self, size: Size) -> list[View]:
        processor = self.detector.image_processor
        return [processor.create_view(tile.window) for tile in processor.get_tiles(size)]

    def _generate_proposals(self, image: Image.Image) -> Proposals | None:
        proposals = self.detector.generate_proposals([self.detector.load_input(image)])
        return None if proposals is None else proposals[0]

    def _prepare_inputs(
        self, image: Image.Image, view: View, proposals: Proposals | None, size: dict[str, int] | None
    ) -> ModelInputs:
        crop = view.crop_image(image)
        processor = self.detector.image_processor
        size = size or processor.size  # An explicit `size` disables tiling.
        if proposals is None:
            return processor([crop], size=size)
        is_visible = view.compute_visible_fraction(proposals.boxes_xyxy) > 0.5
        normalized_boxes = view.normalize_boxes(proposals.boxes_xyxy)[is_visible]
        boxes = scale_boxes(normalized_boxes.clamp(0, 1), *view.window_size)
        # With `join_head_proposals`, the proposal head already covers each view, much faster than SAM.
        needs_sam = view.window_size != image.size and not self.detector.model.config.join_head_proposals
        window_proposals = self._generate_proposals(crop) if needs_sam else None
        if window_proposals is not None:
            boxes = torch.cat([window_proposals.boxes_xyxy, boxes])
        return processor([crop], proposals=[boxes], size=size)
