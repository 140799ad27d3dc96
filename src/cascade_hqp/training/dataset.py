"""The examples of `train`, which depend only on seed, image and epoch, so they can be cached and resumed."""

import math
from itertools import islice
from random import Random
from statistics import median_low

import torch
from datasets import Dataset
from PIL import Image

from cascade_hqp.data.schema import disable_image_decoding, get_column
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.training.augmentation import Augmentation
from cascade_hqp.training.collator import read_sample, sample_view
from cascade_hqp.training.features import Example, FeatureCache

_TILES_PER_EXAMPLE = 8
_MAX_CACHED_VIEWS = 1500
_MAX_SAMPLED_SIZES = 200


def get_median_tile_count(dataset: Dataset, image_processor: CascadeHqpImageProcessor) -> int:
    """Return the median number of tiles that the dataset's images have."""
    sizes = zip(get_column(dataset, "width"), get_column(dataset, "height"), strict=True)
    return median_low(len(image_processor.get_tiles(size)) for size in islice(sizes, _MAX_SAMPLED_SIZES))


def count_examples_per_image(dataset: Dataset, image_processor: CascadeHqpImageProcessor) -> int:
    """Return how many examples an epoch takes from each image: more than one where it has many tiles."""
    return math.ceil(get_median_tile_count(dataset, image_processor) / _TILES_PER_EXAMPLE)


class TrainingDataset(torch.utils.data.Dataset[Example]):
    """A dataset's rows as the model's inputs.

    Args:
        dataset: Rows in the package's schema.
        image_processor: Resizes and normalizes the images.
        augmentation: None disables augmentation.
        view_count: How many different views of an example the epochs cycle through. None never repeats one.
        cache: Stores the backbone features of each view.
        seed: The seed of the augmentation.
    """

    def __init__(
        self,
        dataset: Dataset,
        image_processor: CascadeHqpImageProcessor,
        *,
        augmentation: Augmentation | None = None,
        view_count: int | None = None,
        cache: FeatureCache | None = None,
        seed: int = 0,
    ) -> None:
        self.rows = disable_image_decoding(dataset)
        self.image_processor = image_processor
        self.augmentation = augmentation
        self.view_count = view_count if augmentation else 1
        self.cache = cache
        self.seed = seed
        self.epoch = 0
        self._examples_per_image = count_examples_per_image(dataset, image_processor)
        self._cached_views: dict[tuple[int, int], ImageSample] = {}

    def __len__(self) -> int:
        return len(self.rows) * self._examples_per_image

    def __getitem__(self, index: int) -> Example:
        image_index, repeat_index = divmod(index, self._examples_per_image)
        cycle_index = self.epoch % self.view_count if self.view_count else self.epoch
        view = self._get_view(image_index, cycle_index * self._examples_per_image + repeat_index)
        if self.cache is None:
            return self.image_processor.encode_sample(view)
        return self.cache.encode_sample(view, self.image_processor)

    def _get_view(self, image_index: int, view_index: int) -> ImageSample:
        if (image_index, view_index) not in self._cached_views:
            sample = read_sample(self.rows[image_index], self.image_processor)
            # Decoding a large image takes longer than a step, so create all of its views while the cache has room.
            total_view_count = (self.view_count or 0) * self._examples_per_image
            if not 0 < total_view_count <= _MAX_CACHED_VIEWS - len(self._cached_views):
                return self._create_view(sample, view_index)
            for index in range(total_view_count):
                self._cached_views[image_index, index] = self._create_view(sample, index)
        return self._cached_views[image_index, view_index]

    def _create_view(self, sample: ImageSample, view_index: int) -> ImageSample:
        # Seed by pixels and not by row index, so that adding an image keeps the other images' cached features valid.
        thumbnail = sample.loaded_image.image.resize((4, 4), Image.Resampling.NEAREST)
        random = Random(f"{self.seed} {sample.size} {thumbnail.tobytes().hex()} {view_index}")
        # View 0 of a fixed set is not augmented, because fitting the kernel head has cached its features.
        is_unaugmented = self.view_count and view_index == 0 and self.image_processor.zoom == 1
        return sample_view(
            sample, self.image_processor, None if is_unaugmented else self.augmentation, random
        )
