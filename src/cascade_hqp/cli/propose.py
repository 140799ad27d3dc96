"""`cascade-hqp propose`."""

from pathlib import Path
from typing import Annotated

import typer

from cascade_hqp.cli import options
from cascade_hqp.cli.terminal import print_message, print_table


def propose(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A dataset, or a directory of images.")],
    preset: Annotated[options.ProposalPreset, typer.Option(help="The density of SAM's prompts.")] = "fast",
    sam_model: options.SamModelOption = None,
    split: Annotated[str | None, typer.Option(help="Default: all.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the dataset here with a proposals column.")] = None,
    images: options.ImagesOption = None,
    limit: options.LimitOption = None,
    batch_size: options.DeviceBatchSizeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Compute SAM's proposals into the cache, and report their recall on labelled data."""
    from cascade_hqp.core.devices import get_process_state
    from cascade_hqp.data.loading import load_images_or_dataset
    from cascade_hqp.data.splits import select_split
    from cascade_hqp.data.writers import save_detection_dataset
    from cascade_hqp.io.outputs import OutputDirectory
    from cascade_hqp.proposals.dataset import RECALL_IOUS, add_proposals, measure_coverage, remove_proposals
    from cascade_hqp.proposals.proposer import SamProposer

    if out:
        OutputDirectory(out, "convert").check_usable()
    proposer = SamProposer.from_preset(preset, model=sam_model, device=device)
    splits = load_images_or_dataset(data, images=images)
    requested_split = select_split(splits, split, preferred_splits=()) if split else None
    with_proposals = {}
    for name, rows in splits.items():
        if requested_split is None or rows is requested_split:
            selected_rows = remove_proposals(rows).select(range(len(rows))[:limit])
            with_proposals[name] = add_proposals(selected_rows, proposer, batch_size)
    if not get_process_state().is_main_process:
        return

    table = []
    for name, rows in with_proposals.items():
        coverage = measure_coverage(rows)
        recalls = [f"{recall:.3f}" if coverage.object_count else "-" for recall in coverage.recall.values()]
        table.append([name, f"{len(rows):,}", *recalls, f"{coverage.mean_count:.1f}"])
    print_table(["Split", "Images", *(f"R@{iou}" for iou in RECALL_IOUS), "Proposals"], table)
    if out:
        save_detection_dataset(with_proposals, out, to="parquet")
        print_message(f"Saved {out}")
