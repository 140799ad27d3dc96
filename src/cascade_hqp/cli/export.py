"""`cascade-hqp export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from cascade_hqp.cli.terminal import print_message


def export(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint, or 'starter'.")],
    out: Annotated[Path | None, typer.Option(help="Default: a new directory, onnx, onnx-2, ...")] = None,
    layout: Annotated[
        Literal["default", "yolo"],
        typer.Option(
            help="yolo: a nano model with YOLOv8's input and output, for Frigate, NPUs and TensorRT."
        ),
    ] = "default",
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantize, for speed on a CPU. A nano model needs --check-on.")
    ] = False,
    float16: Annotated[
        bool, typer.Option("--float16", help="Run a nano model in float16, for a GPU.")
    ] = False,
    image_size: Annotated[
        int | None, typer.Option(min=32, help="Smaller is faster and less accurate.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="The minimum score that the file returns. Default: the checkpoint's.")
    ] = None,
    check_on: Annotated[
        str | None,
        typer.Option(
            metavar="DATA",
            help="An image, a directory or a dataset to check on. With labels, the file's AP is measured too.",
        ),
    ] = None,
) -> None:
    """Write a checkpoint as one ONNX file, and check it against PyTorch."""
    from cascade_hqp.detector.onnx import ONNX_FILE_NAME
    from cascade_hqp.export.exporter import export_checkpoint
    from cascade_hqp.export.settings import ExportSettings
    from cascade_hqp.io.output_names import find_unused_path

    settings = ExportSettings(
        layout=layout, int8=int8, float16=float16, image_size=image_size, threshold=threshold
    )
    output_directory = out or find_unused_path(Path("onnx"))
    report = export_checkpoint(model, output_directory, settings, check_on or ())
    print_message(
        f"Saved {output_directory / ONNX_FILE_NAME}. On {check_on or 'generated scenes'}, its detections agree by "
        f"{report.agreement:.1%} with those of the same network in PyTorch."
    )
    for message in report.messages:
        print_message(message)
