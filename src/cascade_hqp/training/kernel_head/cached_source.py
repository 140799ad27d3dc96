"""A `ViewSource` of image files whose decoded views are kept from one fit to the next."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cachetools import LRUCache

from cascade_hqp.io.outputs import AnyPath
from cascade_hqp.model.network.kernel import BoxEmbedder
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.structures.detections import GroundTruth
from cascade_hqp.training.features import FeatureCache
from cascade_hqp.training.folds import ImageInfo
from cascade_hqp.training.initialization import Model
from cascade_hqp.training.kernel_head.embeddings import CachedViewEmbedder, ViewEmbedder
from cascade_hqp.training.kernel_head.fitting import ViewAssignment
from cascade_hqp.training.kernel_head.flipping import FlipSample
from cascade_hqp.training.kernel_head.objectness import FoldNetworks
from cascade_hqp.training.kernel_head.sources import FLIP_EMBEDDER_IMAGES, ViewSource
from cascade_hqp.training.kernel_head.views import (
    DecodedView,
    EncodedCrop,
    decode_crop,
    generate_inference_crops,
)

_MAX_CACHED_VIEWS = 400
_MAX_CACHED_FLIP_SAMPLES = 400


def create_cache_key(file: AnyPath, ground_truth: GroundTruth | None = None) -> Hashable:
    """Return a key that changes with the file or its labels."""
    labels = (
        None if ground_truth is None else repr([column.tolist() for column in vars(ground_truth).values()])
    )
    return os.fspath(file), Path(file).stat().st_mtime_ns, labels


class ViewCache:
    """A model for some classes, a processor at some scale, and all that was computed with them.

    Attributes:
        components: The fold networks and the embedder of the first fit, which later fits reuse.
        fitted_folds: The fold that each file had in that first fit.
    """

    def __init__(self, model: Model, processor: CascadeHqpImageProcessor, features: FeatureCache) -> None:
        self.model = model
        self.processor = processor
        self.features = features
        self.components: tuple[FoldNetworks, ViewEmbedder] | None = None
        self.fitted_folds: dict[str, int | None] = {}
        self.flip_embedder: BoxEmbedder | None = None
        self.flip_samples: LRUCache[Hashable, FlipSample] = LRUCache(_MAX_CACHED_FLIP_SAMPLES)
        self._views: LRUCache[Hashable, list[DecodedView]] = LRUCache(
            _MAX_CACHED_VIEWS, lambda views: min(len(views), _MAX_CACHED_VIEWS)
        )
        self._lock = threading.Lock()

    def generate_inference_crops(self, file: AnyPath) -> Iterator[EncodedCrop]:
        (sample,) = self.processor.load_samples(file)
        return generate_inference_crops(sample, self.processor, self.features)

    def decode_inference_views(self, file: AnyPath, *, is_held_out: bool) -> list[DecodedView]:
        """Decode all views of an image. With `is_held_out`, use a network whose probe was not fitted to it."""
        fold = self.fitted_folds.get(os.fspath(file)) if is_held_out else None
        return self.get_or_decode_views(
            create_cache_key(file), fold, lambda: self.generate_inference_crops(file)
        )

    def get_or_decode_views(
        self, key: Hashable, fold: int | None, generate_crops: Callable[[], Iterable[EncodedCrop]]
    ) -> list[DecodedView]:
        assert self.components is not None
        with self._lock:
            views = self._views.get((key, fold))
        if views is None:
            network = self.components[0].get_network(fold)
            views = [decode_crop(network, crop) for crop in generate_crops()]
            with self._lock:
                self._views[key, fold] = views
        return views


class FileViewSource(ViewSource):
    """Image `files` with their objects, for one fit. Its results go into `view_cache`, and come from there."""

    center_counts = range(
        1024, 1025
    )  # The user waits for each fit, whose time grows with the square of this.
    embedder_class = CachedViewEmbedder

    def __init__(
        self,
        view_cache: ViewCache,
        files: Sequence[AnyPath],
        ground_truths: Sequence[GroundTruth],
        images: Sequence[ImageInfo],
    ) -> None:
        super().__init__(view_cache.model, view_cache.processor, view_cache.features, images)
        self._view_cache = view_cache
        self._files = files
        self._ground_truths = ground_truths

    def load_sample(self, assignment: ViewAssignment) -> ImageSample:
        (sample,) = self.processor.load_samples(self._files[assignment.image_index])
        return replace(sample, ground_truth=self._ground_truths[assignment.image_index])

    def fit_components(
        self, assignments: Sequence[ViewAssignment], *, horizontal_flip: bool, keeps_probe: bool
    ) -> None:
        cache = self._view_cache
        if cache.components is None:
            with_objects = [x for x in assignments if len(self._ground_truths[x.image_index])]
            super().fit_components(with_objects, horizontal_flip=horizontal_flip, keeps_probe=keeps_probe)
            self._sampled_crops.clear()
            cache.fitted_folds = {os.fspath(self._files[x.image_index]): x.fold for x in assignments}
            cache.components = self.networks, self.embedder
        self.networks, self.embedder = cache.components

    def decode_views(self, assignment: ViewAssignment, *, horizontal_flip: bool = False) -> list[DecodedView]:
        return self._view_cache.get_or_decode_views(
            (self._create_key(assignment.image_index), horizontal_flip),
            self._view_cache.fitted_folds.get(os.fspath(self._files[assignment.image_index])),
            lambda: self.generate_crops(assignment, horizontal_flip=horizontal_flip),
        )

    def create_flip_samples(self, image_indices: Sequence[int]) -> list[FlipSample]:
        cache = self._view_cache
        if cache.flip_embedder is None:
            crops = [self._create_flip_pair(index)[0] for index in image_indices[:FLIP_EMBEDDER_IMAGES]]
            cache.flip_embedder = ViewEmbedder(self.model, crops).box_embedder
        samples = []
        for index in image_indices:
            is_complete = self.images[index].is_complete
            key = self._create_key(index), is_complete
            if key not in cache.flip_samples:
                pair = self._create_flip_pair(index)
                cache.flip_samples[key] = FlipSample.from_crops(
                    *pair, cache.flip_embedder, is_complete=is_complete
                )
            samples.append(cache.flip_samples[key])
        return samples

    def _create_key(self, image_index: int) -> Hashable:
        return create_cache_key(self._files[image_index], self._ground_truths[image_index])
