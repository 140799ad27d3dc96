"""Conversion of dataset rows to model inputs, and to batches for an unmodified `Trainer`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from datasets import Dataset

from cascade_hqp.data.schema import disable_image_decoding
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.processing.padding import pad_examples
from cascade_hqp.proposals.column import get_or_generate_proposals
from cascade_hqp.training.augmentation import Augmentation, sample_tile


def read_sample(row: Mapping[str, Any], image_processor: CascadeHqpImageProcessor) -> ImageSample:
    """Load a row's image, with the proposals of its `proposals` column or else SAM's."""
    image = image_processor.load_input(row["image"])
    generate: Any = image_processor.generate_proposals if image_processor.use_sam else lambda _: [None]
    (proposals,) = get_or_generate_proposals([row], [image], image_processor.proposal_settings, generate)
    return ImageSample.from_annotations(image, row["objects"], proposals)


def sample_view(
    sample: ImageSample,
    image_processor: CascadeHqpImageProcessor,
    augmentation: Augmentation | None,
    random: Random,
) -> ImageSample:
    """Return one view of the sample at the size of the model's input."""
    if augmentation is None:
        return sample.crop_to_view(sample_tile(sample, image_processor, random))
    return augmentation(sample, image_processor, random)


@dataclass
class DetectionCollator:
    """Turns rows of `load_detection_dataset`, or of `augmented`, into padded model inputs with `labels`.

    If the processor tiles images, each row gives one random tile.
    """

    image_processor: CascadeHqpImageProcessor

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        processor = self.image_processor
        examples = []
        for row in rows:
            # Deterministic rows must not advance PyTorch's generator, so that a resumed run is reproducible.
            is_random = "augmentation" in row or processor.zoom > 1
            random = Random(int(torch.randint(2**62, ())) if is_random else 0)
            view = sample_view(read_sample(row, processor), processor, row.get("augmentation"), random)
            examples.append(processor.encode_sample(view))
        return pad_examples(examples)


def augmented(dataset: Dataset, augmentation: Augmentation | None = None) -> Dataset:
    """Return a view of `dataset` whose rows `DetectionCollator` augments, after it has their proposals."""
    return disable_image_decoding(dataset).with_transform(_AugmentationColumn(augmentation or Augmentation()))


@dataclass
class _AugmentationColumn:
    """A picklable dataset transform that adds `augmentation` to each row."""

    augmentation: Augmentation

    def __call__(self, batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return batch | {"augmentation": [self.augmentation] * len(batch["image"])}
