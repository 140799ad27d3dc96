"""Classification of box crops with SigLIP, to verify an annotator's classes."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision import ops
from transformers import AutoConfig, AutoImageProcessor, PreTrainedTokenizerFast, SiglipModel

from cascade_hqp.core.devices import get_fastest_dtype
from cascade_hqp.core.errors import InputError, translate_model_errors
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.structures.boxes import cxcywh_to_xyxy, scale_boxes, xyxy_to_cxcywh

DEFAULT_VERIFIER = "google/siglip-base-patch16-224"

_CROP_SCALE = 1.15  # The crop size divided by the box size.
_MIN_ASPECT_RATIO = 0.6  # Crops are stretched to a square, so a thin box is first widened.
_TEXT_BATCH_SIZE = 256


class ClassVerifier:
    """Scores crops of an image against the phrase of each class."""

    @torch.no_grad()
    def __init__(self, name: str, phrases: Sequence[str], device: torch.device) -> None:
        with translate_model_errors(name):
            model_type = AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
            if model_type != "siglip":
                raise InputError(f"'{name}' is a {model_type} model. The verifier must be SigLIP, or none.")
            model: Any = SiglipModel.from_pretrained(name, dtype=get_fastest_dtype(device)).to(device)
            self._processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            # From `tokenizer.json`, because SigLIP's own tokenizer class needs SentencePiece installed.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
        # SigLIP reads the last position, so it needs the padding that it was trained with, and no mask.
        tokens = tokenizer(
            [f"a photo of a {phrase.lower()}." for phrase in phrases],
            padding="max_length",
            max_length=model.config.text_config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        )["input_ids"].to(device)
        text_embeddings = torch.cat(
            [model.text_model(part).pooler_output for part in tokens.split(_TEXT_BATCH_SIZE)]
        )
        self._text_embeddings = (F.normalize(text_embeddings.float()) * model.logit_scale.float().exp()).cpu()
        self._bias = float(model.logit_bias)
        self._vision_model = model.vision_model

    @torch.no_grad()
    def __call__(self, loaded_image: LoadedImage, boxes_xyxy: Tensor) -> Tensor:
        """Return `(boxes, classes)` logits."""
        if not len(boxes_xyxy):
            return torch.empty(0, len(self._text_embeddings))
        size = (self._vision_model.config.image_size,) * 2
        crops = [
            loaded_image.image.resize(size, Image.Resampling.BICUBIC, box=crop_box)
            for crop_box in _compute_crop_boxes(loaded_image, boxes_xyxy).tolist()
        ]
        pixels = self._processor(crops, return_tensors="pt")["pixel_values"]
        embeddings = self._vision_model(
            pixels.to(self._vision_model.device, self._vision_model.dtype)
        ).pooler_output
        return F.normalize(embeddings.float().cpu()) @ self._text_embeddings.T + self._bias


def _compute_crop_boxes(loaded_image: LoadedImage, boxes_xyxy: Tensor) -> Tensor:
    """Return each box with some context, in pixels of `loaded_image.image`."""
    width, height = loaded_image.image.size
    boxes = scale_boxes(boxes_xyxy, width / loaded_image.width, height / loaded_image.height)
    centers, sizes = xyxy_to_cxcywh(boxes).chunk(2, dim=1)
    sizes = _CROP_SCALE * sizes.maximum(_MIN_ASPECT_RATIO * sizes.amax(dim=1, keepdim=True))
    return ops.clip_boxes_to_image(cxcywh_to_xyxy(torch.cat([centers, sizes], dim=1)), (height, width))
