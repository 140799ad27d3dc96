"""`cascade-hqp inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from cascade_hqp.cli import options
from cascade_hqp.cli.detector_options import get_dataset_paths
from cascade_hqp.cli.terminal import print_message, print_table


def inspect(
    data: options.DataArgument,
    html: Annotated[
        Path | None,
        typer.Option(
            "--html",
            "--out",
            dir_okay=False,
            help="The HTML report. Default: a new file, inspect.html, inspect-2.html, ...",
        ),
    ] = None,
    gallery: Annotated[int, typer.Option(min=0, help="Images to show from each split.")] = 24,
    check_images: Annotated[bool, typer.Option(help="Open every image, to find damaged files.")] = True,
    images: options.ImagesOption = None,
    crowds_as_objects: options.CrowdsAsObjectsOption = False,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Count a dataset's objects, list its problems, and show both on an HTML page."""
    from cascade_hqp.data.loading import load_detection_dataset
    from cascade_hqp.io.output_names import find_unused_path
    from cascade_hqp.io.outputs import prepare_outputs
    from cascade_hqp.report.dataset_page import write_dataset_report
    from cascade_hqp.report.summary import summarize_dataset

    html = html or find_unused_path(Path("inspect.html"))
    prepare_outputs([html], inputs=get_dataset_paths(data, images), overwrite=overwrite)
    splits = load_detection_dataset(data, images=images, crowds_as_objects=crowds_as_objects)
    summary = summarize_dataset(splits, open_images=check_images)

    sections = (
        [[name, *(f"{count:,}" for count in counts)] for name, counts in rows.items()]
        for rows in (summary.instances, summary.totals)
    )
    print_table(["Class", *summary.splits], *sections)
    print_message()
    for line in "\n".join(summary.problems or ["No problems found."]).split("\n"):
        print_message(line)
    write_dataset_report(summary, html, title=data, gallery_size=gallery)
    print_message(f"Saved {html}")
