"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

DataArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA", help="A dataset directory, annotation file or Hub id (owner/name[:config])."
    ),
]
ImagesOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--images",
        metavar="DIR",
        help="A directory outside the dataset that holds its images. Can be given several times.",
    ),
]
CrowdsAsObjectsOption = Annotated[
    bool,
    typer.Option(
        "--crowds-as-objects", help="Count `iscrowd` regions as objects. Mask tools mark every object so."
    ),
]
DeviceOption = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. Default: a GPU if there is one.")
]
BatchSizeOption = Annotated[int, typer.Option(min=1, help="Images in one batch.")]
DeviceBatchSizeOption = Annotated[
    int | None, typer.Option(min=1, help="Images in one batch. Default: more on a GPU.")
]
LimitOption = Annotated[int | None, typer.Option(min=1, help="Use only the first N images.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace earlier output.")]
SeedOption = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
ProposalPreset = Literal["sparse", "fast", "thorough", "paper"]
SamModelOption = Annotated[
    str | None, typer.Option(help="Another SAM: a Hub id, a directory or a .pth file.")
]
