"""Point and box prompts on a window of an image that SAM has embedded once."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import ops

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.proposals.candidates import masks_to_proposals
from cascade_hqp.proposals.sam.masks import masks_to_boxes
from cascade_hqp.proposals.sam.model import SamRunner, scale_to_longest_edge, use_inference_mode
from cascade_hqp.structures.boxes import compute_box_iou, scale_boxes
from cascade_hqp.structures.cropping import scale_window
from cascade_hqp.structures.detections import Proposals
from cascade_hqp.structures.views import View, Window

_BOX_BATCH_SIZE = 16
# Two masks of one click are duplicates if their boxes have a higher IoU.
_DUPLICATE_IOU = 0.9


class EmbeddedWindow:
    """The `window` of an image, resized to `longest_edge` and embedded. Coordinates are the image's pixels.

    Creating one runs SAM's encoder, and a prompt then takes a small fraction of that time. Threads may share it.
    """

    def __init__(
        self,
        sam: SamRunner,
        image: LoadedImage,
        window: Window | None,
        longest_edge: int,
        *,
        pad_to_canvas: bool = False,
    ) -> None:
        left, top, right, bottom = map(round, window or (0, 0, image.width, image.height))
        self.window = max(left, 0), max(top, 0), min(right, image.width), min(bottom, image.height)
        if self.window[0] >= self.window[2] or self.window[1] >= self.window[3]:
            raise InputError(f"The window {window} has no part of a {image.width} x {image.height} image.")
        x0, y0, x1, y1 = scale_window(image.image, self.window, (image.width, image.height))
        self._view = View(self.window, scale_to_longest_edge((x1 - x0, y1 - y0), longest_edge))
        crop = image.image.resize(self._view.size, Image.Resampling.BILINEAR, (x0, y0, x1, y1))
        self._device = sam.device
        with use_inference_mode(self._device):
            (self._embedded,) = sam.embed_images([crop], longest_edge, pad_to_canvas=pad_to_canvas)

    def boxes_at(self, x: float, y: float) -> Proposals:
        """Return up to four boxes for a click, such as an object, its part and its group, best first."""
        with use_inference_mode(self._device):
            decoder = self._embedded.decoder
            decoded = decoder.decode_points(self._to_input_pixels(torch.tensor([[x, y, x, y]]))[:, :2])
            proposals = masks_to_proposals(
                self._embedded, decoded.predicted_iou[0], decoder.compute_mask_logits(decoded)[0]
            )
        boxes = self._view.denormalize_boxes(proposals.boxes_xyxy.cpu())
        scores = proposals.scores.cpu()
        kept_indices = ops.nms(boxes, scores, _DUPLICATE_IOU)
        return Proposals(boxes, scores)[kept_indices[ops.box_area(boxes[kept_indices]) > 0]]

    def predict_mask_logits(self, boxes_xyxy: Tensor, *, best_fit: bool = False) -> Tensor:
        """Return the `(boxes, rows, columns)` logits of the object in each box, at SAM's own resolution.

        Args:
            best_fit: Instead of SAM's single mask, take the one of its four with the highest predicted IoU x
                the IoU of its box with the prompt. Only for boxes that are known to fit their objects.
        """
        selected_logits = []
        with use_inference_mode(self._device):
            decoder = self._embedded.decoder
            for boxes in boxes_xyxy.float().cpu().split(_BOX_BATCH_SIZE):
                decoded = decoder.decode_boxes(self._to_input_pixels(boxes))
                logits = decoder.compute_mask_logits(decoded).float().cpu()
                prompt_iou = compute_box_iou(self.masks_to_boxes(logits), boxes[:, None])
                mask_indices = (prompt_iou * decoded.predicted_iou.cpu()).argmax(1) if best_fit else 0
                selected_logits.append(logits[torch.arange(len(boxes)), mask_indices])
        return torch.cat(selected_logits)

    def masks_to_boxes(self, logits: Tensor) -> Tensor:
        """Return the box of each mask that `predict_mask_logits` gave."""
        return self._view.denormalize_boxes(self._embedded.normalize_boxes(masks_to_boxes(logits)))

    def crop_mask(self, logits: Tensor, region: Window) -> np.ndarray:
        """Return one mask's `logits` as booleans for the pixels of `region`, which lies inside the window."""
        left, top, right, bottom = region
        cells = scale_boxes(self._view.normalize_boxes(torch.tensor(region).double()), *self._view.size)
        limits = torch.tensor(logits.shape[::-1] * 2)
        box = (cells / self._embedded.stride).clamp(min=0).minimum(limits).tolist()
        resized = Image.fromarray(logits.numpy()).resize(
            (right - left, bottom - top), Image.Resampling.BILINEAR, tuple(box)
        )
        return np.asarray(resized) > 0

    def _to_input_pixels(self, boxes_xyxy: Tensor) -> Tensor:
        return scale_boxes(self._view.normalize_boxes(boxes_xyxy.float()), *self._view.size).to(self._device)
