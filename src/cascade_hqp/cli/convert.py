"""`cascade-hqp convert`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cascade_hqp.cli.options import CrowdsAsObjectsOption, DataArgument, ImagesOption


class DatasetFormat(StrEnum):
    COCO = "coco"
    VOC = "voc"
    YOLO = "yolo"
    PARQUET = "parquet"


def convert(
    data: DataArgument,
    out: Annotated[Path, typer.Option(help="A new or empty directory.")],
    to: Annotated[
        DatasetFormat, typer.Option("--to", "--format", case_sensitive=False, help="The format to write.")
    ] = DatasetFormat.PARQUET,
    box_format: Annotated[
        str | None,
        typer.Option(
            help="The format of DATA's boxes, where that is ambiguous: xywh, xyxy, cxcywh or yxyx in pixels, "
            "or such as xyxy-normalized for fractions of the image."
        ),
    ] = None,
    images: ImagesOption = None,
    crowds_as_objects: CrowdsAsObjectsOption = False,
) -> None:
    """Write a dataset, with its images, as COCO, VOC, YOLO or Parquet."""
    from cascade_hqp.data.loading import load_detection_dataset
    from cascade_hqp.data.writers import save_detection_dataset
    from cascade_hqp.io.outputs import OutputDirectory

    OutputDirectory(out, "convert").check_usable()
    dataset = load_detection_dataset(
        data, box_format=box_format, images=images, crowds_as_objects=crowds_as_objects
    )
    save_detection_dataset(dataset, out, to=to.value)
    counts = ", ".join(f"{len(rows)} {split}" for split, rows in dataset.items())
    typer.echo(f"Wrote {counts} images to {out} as {to.value}.")
