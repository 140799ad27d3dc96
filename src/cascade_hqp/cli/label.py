"""`cascade-hqp label`."""

from pathlib import Path
from typing import Annotated

import typer

from cascade_hqp.cli.detector_options import CqtrOption, TileSizeOption, TilesOption
from cascade_hqp.cli.options import BatchSizeOption, DeviceOption
from cascade_hqp.cli.synthesize import OutputDirectoryOption, drop_unset_options, print_summary
from cascade_hqp.core.defaults import DEFAULT_BATCH_SIZE


def label(
    photos: Annotated[Path, typer.Argument(help="A directory of images, read recursively.")],
    out: OutputDirectoryOption,
    classes: Annotated[
        str | None,
        typer.Option(help="The classes to detect: cat,dog,tv=television. Default: the annotator's own."),
    ] = None,
    annotator: Annotated[
        str | None,
        typer.Option(help="Any detector: a directory, a Hub name or starter. Default: OWL-ViT base."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="The minimum score of a label. Default: calibrated for each class."),
    ] = None,
    verifier: Annotated[
        str | None, typer.Option(help="The SigLIP that checks an open-vocabulary model's classes, or none.")
    ] = None,
    tiles: TilesOption = False,
    tile_size: TileSizeOption = None,
    cqtr: CqtrOption = False,
    batch_size: BatchSizeOption = DEFAULT_BATCH_SIZE,
    device: DeviceOption = None,
) -> None:
    """Make a model-labelled dataset from a directory of images, with class names or a trained detector."""
    if cqtr and (tiles or tile_size):
        raise typer.BadParameter("CQTR and tiles both zoom in. Choose one.")
    from cascade_hqp import CqtrDetector, TiledDetector
    from cascade_hqp.labeling.pseudo_labels import AnnotatorSource, load_annotator_detector
    from cascade_hqp.synthesis.label import UNREADABLE, label_photos

    model: AnnotatorSource | None = annotator
    if cqtr or tiles or tile_size:
        detector = load_annotator_detector(annotator, classes, device)
        model = CqtrDetector(detector) if cqtr else TiledDetector(detector, tile_size)
    options = drop_unset_options(threshold=threshold, verifier=verifier)
    summary = label_photos(
        photos, classes, out, annotator=model, batch_size=batch_size, device=device, **options
    )
    print_summary(summary)
    if summary and UNREADABLE in summary.events:
        raise typer.Exit(1)
