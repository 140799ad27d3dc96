"""Labelled and pseudo-labelled images as the sources of mosaics, decoded on demand in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache
from datasets import Dataset
from PIL import Image

from cascade_hqp.data.schema import disable_image_decoding, get_ground_truths
from cascade_hqp.io.images import ImageSource
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.training.nano.mosaics import BOX, SourceImage

_MAX_CACHED_PIXELS = 2**28  # 1 GiB in each loader process.
# Mosaics magnify by up to this factor, so more pixels would only slow their resizing.
_OVERSAMPLING = 1.5


@dataclass(frozen=True)
class DatasetImage:
    """The image in one `row` of an undecoded `dataset`, which stays on disk until it is needed."""

    dataset: Dataset
    row: int


@dataclass(frozen=True)
class AnnotatedImage:
    """An image and its `objects`, as in `SourceImage` but in pixels of the upright original."""

    source: ImageSource | DatasetImage
    objects: np.ndarray

    def get_source(self) -> ImageSource:
        if isinstance(self.source, DatasetImage):
            return self.source.dataset[self.source.row]["image"]
        return self.source


class SourceImages(Sequence[SourceImage]):
    """Decodes `images` at the scale at which `processor` shows them to the model."""

    def __init__(self, images: Sequence[AnnotatedImage], processor: CascadeHqpImageProcessor) -> None:
        self.annotated_images = images
        self._processor = processor
        self._cache: LRUCache[int, SourceImage] = LRUCache(_MAX_CACHED_PIXELS, _count_pixels)

    def __len__(self) -> int:
        return len(self.annotated_images)

    def __getitem__(self, index: Any) -> Any:
        if index not in self._cache:
            self._cache[index] = self._decode_image(self.annotated_images[index])
        return self._cache[index]

    def _decode_image(self, annotated: AnnotatedImage) -> SourceImage:
        loaded = self._processor.load_input(annotated.get_source())
        # The first view is a tile of the finest level, or else the whole image.
        input_scale = self._processor.get_views(loaded)[0].magnification
        image = loaded.image
        size = [
            max(round(length * input_scale * _OVERSAMPLING), 1) for length in (loaded.width, loaded.height)
        ]
        if size[0] < image.width:
            image = image.resize((size[0], size[1]), Image.Resampling.BILINEAR)
        objects = annotated.objects.copy()
        objects[:, BOX] *= np.tile([image.width / loaded.width, image.height / loaded.height], 2)
        return SourceImage(image, objects, input_scale * loaded.width / image.width)


def read_annotated_images(dataset: Dataset) -> list[AnnotatedImage]:
    """Return the rows of `dataset`, without decoding their images. Crowds become ignore regions."""
    rows = disable_image_decoding(dataset).select_columns(["image"])
    return [
        AnnotatedImage(
            DatasetImage(rows, row),
            np.column_stack(
                [
                    ground_truth.boxes_xyxy,
                    ground_truth.labels,
                    np.ones(len(ground_truth)),
                    ground_truth.iscrowd,
                ]
            ),
        )
        for row, ground_truth in enumerate(get_ground_truths(dataset))
    ]


def _count_pixels(source: SourceImage) -> int:
    return source.image.width * source.image.height
