"""Proposals for whole datasets, and how well they cover the labeled objects."""

import atexit
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc
import torch
from accelerate.utils import gather_object
from datasets import Dataset, Features
from datasets.arrow_writer import ArrowWriter
from tqdm.auto import tqdm

from cascade_hqp.core.devices import get_process_state
from cascade_hqp.data.schema import append_column, get_ground_truths, iterate_undecoded_rows
from cascade_hqp.io.images import ImageSource, load_reduced_image
from cascade_hqp.io.prefetch import read_in_batches
from cascade_hqp.metrics.recall import compute_best_ious
from cascade_hqp.proposals.column import (
    PROPOSALS_FEATURE,
    format_proposal_origin,
    is_compatible_origin,
    proposals_from_cell,
    proposals_to_cell,
)
from cascade_hqp.proposals.proposer import SamProposer
from cascade_hqp.proposals.settings import ProposalSettings
from cascade_hqp.structures.detections import Proposals

RECALL_IOUS = (0.3, 0.5, 0.7)


@dataclass(frozen=True)
class ProposalCoverage:
    """The fraction of `object_count` with a proposal at each IoU, and the mean number of proposals (Table 7)."""

    recall: dict[float, float]
    mean_count: float
    object_count: int


def stream_proposals(
    sources: Iterable[ImageSource], count: int, proposer: SamProposer, batch_size: int | None = None
) -> Iterator[Proposals]:
    """Yield the proposals of `count` images in order. Under Accelerate, the work is split and then gathered."""
    state, batch_size = get_process_state(), batch_size or proposer.default_batch_size
    local_sources = itertools.islice(sources, state.process_index, None, state.num_processes)
    batches = read_in_batches(load_reduced_image, local_sources, batch_size)
    with tqdm(
        total=count, desc="Proposals", unit="image", disable=None if state.is_main_process else True
    ) as progress_bar:
        for _ in range(0, count, batch_size * state.num_processes):
            process_batches = gather_object([proposer(next(batches, []))])
            interleaved = itertools.chain.from_iterable(itertools.zip_longest(*process_batches))
            ordered = [proposals for proposals in interleaved if proposals is not None]
            progress_bar.update(len(ordered))
            yield from ordered


def iterate_image_sources(dataset: Dataset) -> Iterator[ImageSource]:
    return (row["image"] for row in iterate_undecoded_rows(dataset.select_columns("image")))


def add_proposals(dataset: Dataset, proposer: SamProposer, batch_size: int | None = None) -> Dataset:
    """Return `dataset` with `proposer`'s boxes in a `proposals` column.

    Cells that it has already are kept if the same settings made them, or if their `made_by` is `custom`.
    """
    reusable_flags = _find_reusable_cells(dataset, proposer.settings)
    if all(reusable_flags):
        return dataset
    stored = iter(dataset.with_format(None)["proposals"]) if any(reusable_flags) else itertools.repeat(None)
    missing = itertools.compress(
        iterate_image_sources(dataset), (not is_reusable for is_reusable in reusable_flags)
    )
    generated = stream_proposals(missing, reusable_flags.count(False), proposer, batch_size)
    made_by = format_proposal_origin(proposer.settings)

    directory = tempfile.TemporaryDirectory(prefix="cascade-hqp-", ignore_cleanup_errors=True)
    atexit.register(directory.cleanup)
    path = str(Path(directory.name, "proposals.arrow"))
    with ArrowWriter(
        features=Features(proposals=PROPOSALS_FEATURE), path=path, writer_batch_size=256
    ) as writer:
        for is_reusable, cell in zip(reusable_flags, stored, strict=False):
            writer.write({"proposals": cell if is_reusable else proposals_to_cell(next(generated), made_by)})
        writer.finalize()
    return append_column(remove_proposals(dataset), "proposals", Dataset.from_file(path))


def remove_proposals(dataset: Dataset) -> Dataset:
    return dataset.remove_columns("proposals") if "proposals" in dataset.column_names else dataset


def _find_reusable_cells(dataset: Dataset, settings: ProposalSettings) -> list[bool]:
    if "proposals" not in dataset.column_names:
        return [False] * len(dataset)
    feature = dataset.features["proposals"]
    origins: list[str | None] = [None] * len(dataset)
    if isinstance(feature, dict) and "made_by" in feature:
        batches = dataset.select_columns("proposals").with_format("arrow").iter(1000)
        origins = []
        for batch in batches:
            origins += pc.struct_field(batch["proposals"], "made_by").to_pylist()
    is_compatible = {origin: is_compatible_origin(origin, settings) for origin in set(origins)}
    return [is_compatible[origin] for origin in origins]


def measure_coverage(dataset: Dataset) -> ProposalCoverage:
    """Score a dataset's `proposals` column against its objects that are neither difficult nor crowds."""
    recalled_counts = torch.zeros(len(RECALL_IOUS))
    object_count = 0
    proposal_count = 0
    for cell, ground_truth in zip(dataset["proposals"], get_ground_truths(dataset), strict=True):
        boxes = proposals_from_cell(cell).boxes_xyxy
        best_ious = compute_best_ious(boxes, ground_truth)
        recalled_counts += (best_ious[:, None] >= torch.tensor(RECALL_IOUS)).sum(0)
        object_count += len(best_ious)
        proposal_count += len(boxes)
    recall = dict(zip(RECALL_IOUS, (recalled_counts / max(object_count, 1)).tolist(), strict=True))
    return ProposalCoverage(recall, proposal_count / max(len(dataset), 1), object_count)
