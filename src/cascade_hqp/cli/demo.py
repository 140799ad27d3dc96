"""`cascade-hqp demo`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from cascade_hqp.cli import options
from cascade_hqp.cli.terminal import print_message


def demo(
    out: Annotated[Path | None, typer.Option(help="Default: a new directory, demo, demo-2, ...")] = None,
    device: options.DeviceOption = None,
) -> None:
    """Train a road-sign detector on 16 scenes that it draws itself, test it, and export it."""
    from cascade_hqp.cli.demo_run import run_demo
    from cascade_hqp.io.output_names import find_unused_path

    result = run_demo(out or find_unused_path(Path("demo")), device=device)
    scores = result.evaluation.scores
    print_message(f"On {scores['images']} unseen scenes: AP50 {scores['ap50']:.1%}, AP {scores['ap']:.1%}.")
    print_message(f"Checkpoint: {result.checkpoint}")
    print_message(f"Picture:    {result.image_path}")
    print_message(f"One file:   {result.export_path or 'not exported; see above'}")
    print_message("To label more scenes in the browser, with this detector's suggestions:")
    out = result.checkpoint.parent
    arguments = [out / "unseen", "--model", result.checkpoint, "--out", out / "project"]
    print_message(f"  cascade-hqp teach {shlex.join(map(str, arguments))}")
