"""Class scores from OWL-ViT and OWLv2, whose image and text towers are independent."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from cascade_hqp.core.devices import autocast
from cascade_hqp.core.errors import InputError
from cascade_hqp.structures.boxes import scale_boxes

_TEXT_BATCH_SIZE = 256


class OwlScorer:
    """Encodes the phrases once, and each image once whatever the number of classes."""

    def __init__(self, model: Any, processor: Any, phrases: Sequence[str], dtype: torch.dtype) -> None:
        self.model = model
        self.processor = processor
        self.dtype = dtype
        base_model = getattr(model, model.config.model_type)
        self._queries = _encode_phrases(base_model, processor.tokenizer, list(map(_add_article, phrases)))
        # Only the image tower's matrix products use `dtype`. Its residual stream and the heads stay in float32.
        for module in base_model.vision_model.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.to(dtype)

    def __call__(
        self, images: Sequence[Image.Image], requested_labels: Sequence[Sequence[int]]
    ) -> list[tuple[Tensor, Tensor]]:
        """Return each image's `(N, 4)` boxes as `cxcywh` fractions, and their `(N, classes)` scores."""
        device = self.model.device
        pixels = self.processor.image_processor(list(images), return_tensors="pt")["pixel_values"]
        with autocast(device, self.dtype):
            feature_map = self.model.image_embedder(pixels.to(device))[0].float()
        features = feature_map.flatten(1, 2)
        all_logits = self.model.class_predictor(features, self._queries[None])[0].cpu()
        all_boxes = self.model.box_predictor(features, feature_map).cpu()

        outputs = []
        for image, labels, logits, boxes in zip(images, requested_labels, all_logits, all_boxes, strict=True):
            if self.model.config.model_type == "owlv2":  # Its input is padded to a square.
                boxes = scale_boxes(boxes, max(image.size) / image.width, max(image.size) / image.height)
            scores = torch.zeros_like(logits)
            scores[:, list(labels)] = logits[:, list(labels)].sigmoid()
            outputs.append((boxes, scores))
        return outputs


def _add_article(phrase: str) -> str:
    """Prefix an article: OWL-ViT is markedly more accurate for "a dog" than for "dog", at the best thresholds."""
    return phrase if phrase.lower().startswith(("a ", "an ", "the ")) else f"a {phrase}"


@torch.inference_mode()
def _encode_phrases(base_model: Any, tokenizer: Any, phrases: Sequence[str]) -> Tensor:
    max_length = base_model.config.text_config.max_position_embeddings
    for phrase, ids in zip(phrases, tokenizer(list(phrases))["input_ids"], strict=True):
        if len(ids) > max_length:
            raise InputError(
                f"'{phrase}' is over the model's {max_length} tokens. Give a shorter one: name=phrase."
            )
    text = tokenizer(list(phrases), padding="max_length", max_length=max_length, return_tensors="pt")
    text = text.to(base_model.device)
    batches = zip(
        text["input_ids"].split(_TEXT_BATCH_SIZE), text["attention_mask"].split(_TEXT_BATCH_SIZE), strict=True
    )
    queries = torch.cat([base_model.get_text_features(ids, mask).pooler_output for ids, mask in batches])
    return nn.functional.normalize(queries, dim=-1)
