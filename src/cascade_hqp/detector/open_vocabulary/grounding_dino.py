"""Class scores from Grounding DINO.

Its own post-processing returns decoded tokens, which merge classes ("cat dog") or split them ("dog" for
"hot dog"). Here a class's score is the mean probability over the tokens of its phrase.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from cascade_hqp.core.errors import InputError


@dataclass(frozen=True)
class _Prompt:
    """One prompt about one image; `spans` holds the token positions of each of `labels`."""

    image_index: int
    token_ids: list[int]
    labels: list[int]
    spans: list[slice]


class GroundingDinoScorer:
    """Packs as many classes into each prompt as the model's token limit allows."""

    def __init__(self, model: Any, processor: Any, phrases: Sequence[str]) -> None:
        self.model = model
        self.processor = processor
        tokenizer = processor.tokenizer
        self._start_token_id = tokenizer.cls_token_id
        self._end_token_id = tokenizer.sep_token_id
        self._separator_token_id = tokenizer.convert_tokens_to_ids(".")
        # The model ends a phrase at every "." and "?".
        texts = [re.sub(r"[.?]", " ", phrase.lower()) for phrase in phrases]
        self._tokens = tokenizer(texts, add_special_tokens=False)["input_ids"]
        for phrase, tokens in zip(phrases, self._tokens, strict=True):
            if tokenizer.unk_token_id in tokens or not 0 < len(tokens) <= model.config.max_text_len - 3:
                raise InputError(f"The model cannot read '{phrase}'. Give a short English one: name=phrase.")
        model.model.encoder.register_forward_pre_hook(_cast_text_positions_to_float, with_kwargs=True)

    def __call__(
        self, images: Sequence[Image.Image], requested_labels: Sequence[Sequence[int]]
    ) -> list[tuple[Tensor, Tensor]]:
        """Return each image's `(N, 4)` boxes as `cxcywh` fractions, and their `(N, classes)` scores."""
        pixels = [
            self.processor.image_processor(image, return_tensors="pt")["pixel_values"] for image in images
        ]
        # Padding changes this model's scores, so only prompts of one shape share a batch.
        batches = defaultdict(list)
        for index, labels in enumerate(requested_labels):
            for prompt_index, prompt in enumerate(self._iterate_prompts(index, labels)):
                batches[prompt_index, pixels[index].shape, len(prompt.token_ids)].append(prompt)

        image_boxes: list[list[Tensor]] = [[] for _ in images]
        image_scores: list[list[Tensor]] = [[] for _ in images]
        for _, batch in sorted(batches.items()):
            outputs = self.model(
                pixel_values=torch.cat([pixels[prompt.image_index] for prompt in batch]).to(
                    self.model.device
                ),
                input_ids=torch.tensor([prompt.token_ids for prompt in batch], device=self.model.device),
            )
            for prompt, logits, boxes in zip(
                batch, outputs.logits.cpu(), outputs.pred_boxes.cpu(), strict=True
            ):
                scores = torch.zeros(len(boxes), len(self._tokens))
                for label, span in zip(prompt.labels, prompt.spans, strict=True):
                    scores[:, label] = logits[:, span].sigmoid().mean(dim=1)
                image_boxes[prompt.image_index].append(boxes)
                image_scores[prompt.image_index].append(scores)
        return list(zip(map(torch.cat, image_boxes), map(torch.cat, image_scores), strict=True))

    def _iterate_prompts(self, image_index: int, labels: Sequence[int]) -> Iterator[_Prompt]:
        ids = [self._start_token_id]
        spans: dict[int, slice] = {}
        for label in labels:
            tokens = self._tokens[label]
            if len(ids) + len(tokens) + 2 > self.model.config.max_text_len:
                yield _Prompt(image_index, [*ids, self._end_token_id], list(spans), list(spans.values()))
                ids = [self._start_token_id]
                spans = {}
            spans[label] = slice(len(ids), len(ids) + len(tokens))
            ids += [*tokens, self._separator_token_id]
        yield _Prompt(image_index, [*ids, self._end_token_id], list(spans), list(spans.values()))


def _cast_text_positions_to_float(
    _: nn.Module, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    # Transformers 5.17 gives the position embeddings the dtype of these ids, which truncates them.
    return args, {**kwargs, "text_position_ids": kwargs["text_position_ids"].float()}
