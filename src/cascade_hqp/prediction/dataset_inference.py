"""Inference on a dataset."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from datasets import Dataset
from tqdm.auto import tqdm

from cascade_hqp.data.schema import iterate_undecoded_rows
from cascade_hqp.detector import Detector
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.io.prefetch import read_in_batches
from cascade_hqp.proposals.column import get_or_generate_proposals
from cascade_hqp.structures.detections import Detections, Proposals


def predict_dataset(detector: Detector, dataset: Dataset, batch_size: int | None = None) -> list[Detections]:
    """Return every detection of each image. A `proposals` column saves running SAM, if it fits the model."""
    return [detections for detections, _ in stream_dataset(detector, dataset, batch_size)]


def stream_dataset(
    detector: Detector, dataset: Dataset, batch_size: int | None = None
) -> Iterator[tuple[Detections, Proposals | None]]:
    """Yield each image's detections, with the SAM proposals that they came from."""

    def load_row(row: Mapping[str, Any]) -> tuple[Mapping[str, Any], LoadedImage]:
        return row, detector.load_input(row["image"])

    settings, batch_size = detector.proposal_settings, batch_size or detector.default_batch_size
    with tqdm(total=len(dataset), desc="Detecting", unit="image", leave=False, disable=None) as progress:
        for batch in read_in_batches(load_row, iterate_undecoded_rows(dataset), batch_size):
            rows, images = zip(*batch, strict=True)
            proposals = (
                get_or_generate_proposals(rows, images, settings, detector.generate_proposals)
                if settings
                else None
            )
            yield from zip_longest(detector(images, proposals), proposals or ())
            progress.update(len(batch))
