"""Where the kernel head's stages get the views of the labelled images."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from cascade_hqp.data.schema import disable_image_decoding
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.training.collator import read_sample
from cascade_hqp.training.data import TrainingData
from cascade_hqp.training.dataset import get_median_tile_count
from cascade_hqp.training.features import FeatureCache
from cascade_hqp.training.folds import ImageInfo
from cascade_hqp.training.initialization import Model
from cascade_hqp.training.kernel_head.embeddings import ViewEmbedder
from cascade_hqp.training.kernel_head.fitting import SAMPLE_VIEWS, ViewAssignment
from cascade_hqp.training.kernel_head.flipping import FlipSample
from cascade_hqp.training.kernel_head.objectness import FoldNetworks
from cascade_hqp.training.kernel_head.views import (
    DecodedView,
    EncodedCrop,
    decode_crop,
    generate_training_crops,
)

FLIP_EMBEDDER_IMAGES = 16


class ViewSource(ABC):
    """Labelled images, and the views of them that a model decodes.

    Attributes:
        images: A description of each training image. `ViewAssignment.image_index` indexes it.
        validation_count: The number of separate validation images.
        tile_count: The typical number of tiles in an image.
        center_counts: The range in which the number of kernel centers follows the number of views.
        fits_probe: False if the model's proposal head has been trained on these images already.
        assignments: Each training image's fold, once the kernel head's stage has assigned them.
        networks: Set by `fit_components`, as `embedder` is.
    """

    validation_count = 0
    is_validation_scored = True
    tile_count = 1
    center_counts = range(2048, 3073)
    embedder_class = ViewEmbedder
    fits_probe = True

    assignments: Sequence[ViewAssignment]
    networks: FoldNetworks
    embedder: ViewEmbedder

    def __init__(
        self,
        model: Model,
        processor: CascadeHqpImageProcessor,
        cache: FeatureCache,
        images: Sequence[ImageInfo],
    ) -> None:
        self.model = model.eval()
        self.processor = processor
        self.cache = cache
        self.images = images
        self._sampled_crops: dict[tuple[ViewAssignment, bool], list[EncodedCrop]] = {}

    @abstractmethod
    def load_sample(self, assignment: ViewAssignment) -> ImageSample:
        """Return an image with its objects and its proposals."""

    def generate_crops(
        self, assignment: ViewAssignment, *, horizontal_flip: bool = False
    ) -> Iterator[EncodedCrop]:
        sample = self.load_sample(assignment)
        return generate_training_crops(sample, self.processor, self.cache, horizontal_flip=horizontal_flip)

    def fit_components(
        self, assignments: Sequence[ViewAssignment], *, horizontal_flip: bool, keeps_probe: bool
    ) -> None:
        """Fit the proposal head's probes and the box embedder to the first `SAMPLE_VIEWS` views."""
        sample: list[tuple[int | None, EncodedCrop]] = []
        for assignment in assignments:
            crops = list(self.generate_crops(assignment, horizontal_flip=horizontal_flip))
            self._sampled_crops[assignment, horizontal_flip] = crops
            sample += [(assignment.fold, crop) for crop in crops][: SAMPLE_VIEWS - len(sample)]
            if len(sample) == SAMPLE_VIEWS:
                break
        self.networks = FoldNetworks(self.model, sample if self.fits_probe else (), keeps_probe=keeps_probe)
        self.embedder = self.embedder_class(self.model, [crop for _, crop in sample])

    def decode_views(
        self, assignment: ViewAssignment, *, horizontal_flip: bool = False
    ) -> Iterable[DecodedView]:
        """Decode an image's views with a network whose probe was not fitted to that image."""
        network = self.networks.get_network(assignment.fold)
        sampled_crops = self._sampled_crops.pop((assignment, horizontal_flip), None)
        crops = sampled_crops or self.generate_crops(assignment, horizontal_flip=horizontal_flip)
        return (decode_crop(network, crop) for crop in crops)

    def create_flip_samples(self, image_indices: Sequence[int]) -> list[FlipSample]:
        """Embed the objects in each image's first view, unflipped and flipped."""
        pairs = (self._create_flip_pair(index) for index in image_indices)
        first_pairs = list(islice(pairs, FLIP_EMBEDDER_IMAGES))
        box_embedder = ViewEmbedder(self.model, [original for original, _ in first_pairs]).box_embedder
        return [
            FlipSample.from_crops(*pair, box_embedder, is_complete=self.images[index].is_complete)
            for index, pair in zip(image_indices, chain(first_pairs, pairs), strict=True)
        ]

    def _create_flip_pair(self, image_index: int) -> tuple[EncodedCrop, EncodedCrop]:
        crops = self.generate_crops(ViewAssignment(image_index=image_index), horizontal_flip=True)
        return next(crops), next(crops)


class DatasetViewSource(ViewSource):
    """The splits of `data`, with the training rows shuffled by `seed` as `train`."""

    def __init__(
        self,
        model: Model,
        processor: CascadeHqpImageProcessor,
        cache: FeatureCache,
        data: TrainingData,
        seed: int,
    ) -> None:
        order = data.shuffle_rows(seed)
        super().__init__(model, processor, cache, [data.images[row] for row in order])
        self.train = data.train.select(order, keep_in_memory=True)
        self.validation_count = len(data.validation or ())
        self.is_validation_scored = data.is_validation_scored
        self.tile_count = get_median_tile_count(self.train, processor)
        self._train_rows = disable_image_decoding(self.train)
        self._validation_rows = disable_image_decoding(data.validation or self.train)

    def load_sample(self, assignment: ViewAssignment) -> ImageSample:
        rows = self._train_rows if assignment.is_training else self._validation_rows
        return read_sample(rows[assignment.image_index], self.processor)
