"""`cascade-hqp train`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from cascade_hqp.cli import options
from cascade_hqp.cli.train_report import print_training_result


def train(
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="Dataset directories, annotation files or Hub ids.")
    ],
    out: Annotated[Path, typer.Option(help="A new directory, or that of an interrupted run to resume.")],
    quick: Annotated[bool, typer.Option("--quick", help="Fit the kernel head and stop: seconds.")] = False,
    preset: Annotated[
        Literal["base", "nano", "small", "paper"] | None,
        typer.Option(help="Default: base. nano is a small, fast model; small and paper train from scratch."),
    ] = None,
    init: Annotated[str | None, typer.Option(help="A checkpoint to fine-tune, or 'starter'.")] = None,
    nano: Annotated[
        bool,
        typer.Option(
            help="Also train a nano network into the base preset's model. It takes most of the time."
        ),
    ] = True,
    tune_backbone: Annotated[
        bool | None,
        typer.Option(
            "--tune-backbone/--no-tune-backbone",
            help="Also try to fine-tune the backbone. Default: from 300 images, or from 50 on a GPU.",
        ),
    ] = None,
    unlabelled: Annotated[
        list[Path] | None,
        typer.Option(
            help="An image, a directory or a video that the nano network also learns from. Repeatable."
        ),
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(help="The detector that labels --unlabelled. Default: fitted to the labels.")
    ] = None,
    keep_classes: Annotated[
        bool,
        typer.Option(help="Keep the classes of --init that the data lacks. The network then stays frozen."),
    ] = True,
    epochs: Annotated[int | None, typer.Option(min=1, help="Default: more for fewer images.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Images in a step, over all processes.")
    ] = None,
    learning_rate: Annotated[float | None, typer.Option(min=0, help="Default: the preset's.")] = None,
    limit: options.LimitOption = None,
    patience: Annotated[
        int | None, typer.Option(min=1, help="Stop after N validations with no gain.")
    ] = None,
    keep: Annotated[
        Literal["best", "last"], typer.Option(help="Keep the weights that validate best, or the last.")
    ] = "best",
    flip: Annotated[
        bool | None,
        typer.Option(
            "--flip/--no-flip", help="Train on flipped images too. Default: held-out images decide."
        ),
    ] = None,
    backbone: Annotated[str | None, typer.Option(help="Any checkpoint that AutoBackbone knows.")] = None,
    image_size: Annotated[
        int | None, typer.Option(min=32, help="The side of the model's input. Default: from the labels.")
    ] = None,
    zoom: Annotated[
        float | None,
        typer.Option(min=1, help="Above 1, also look this much closer, in tiles. Default: from the labels."),
    ] = None,
    proposals: Annotated[
        options.ProposalPreset | None,
        typer.Option(help="SAM's settings. Default: the checkpoint's or the preset's."),
    ] = None,
    sam_model: options.SamModelOption = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A model setting. Repeatable.")
    ] = None,
    report_to: Annotated[
        list[str] | None, typer.Option(help="A Trainer logger, such as tensorboard.")
    ] = None,
    images: options.ImagesOption = None,
    crowds_as_objects: options.CrowdsAsObjectsOption = False,
    seed: options.SeedOption = 0,
    device: options.DeviceOption = None,
) -> None:
    """Train a detector. Repeat the command to resume it after an interruption."""
    model = dict(map(_parse_setting, changes or ()))

    from cascade_hqp.core.devices import get_process_state
    from cascade_hqp.data.loading import load_detection_dataset
    from cascade_hqp.io.outputs import OutputDirectory
    from cascade_hqp.training.run import train_detector
    from cascade_hqp.training.settings import TrainingSettings

    settings = TrainingSettings(
        preset=preset,
        init=init,
        keep_classes=keep_classes,
        quick=quick,
        nano=nano,
        tune_backbone=tune_backbone,
        unlabelled=tuple(unlabelled or ()),
        teacher=teacher,
        backbone=backbone,
        image_size=image_size,
        zoom=zoom,
        model=model,
        proposals=proposals,
        sam_model=sam_model,
        flip=flip,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        limit=limit,
        patience=patience,
        keep=keep,
        seed=seed,
        report_to=tuple(report_to or ()),
    )
    OutputDirectory(out, "train").check_usable()
    datasets = [load_detection_dataset(x, images=images, crowds_as_objects=crowds_as_objects) for x in data]
    result = train_detector(datasets, out, settings, device=device)
    if get_process_state().is_main_process:
        print_training_result(result)


def _parse_setting(text: str) -> tuple[str, Any]:
    import yaml

    name, equals, value = text.partition("=")
    try:
        if equals:
            return name.strip(), yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise typer.BadParameter(
        f"Expected NAME=VALUE, such as denoising=uniform, not {text!r}.", param_hint="--set"
    )
