"""The options that select and configure a detector, which several commands share."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cascade_hqp.cli.terminal import print_message

if TYPE_CHECKING:
    from cascade_hqp.detector import Detector

ClassesOption = Annotated[
    str | None,
    typer.Option(metavar="A,B=PHRASE,...", help="What an open-vocabulary model looks for, with no training."),
]
SamOption = Annotated[
    bool | None,
    typer.Option("--sam/--no-sam", help="Also start from SAM's boxes: slower. Default: the checkpoint's."),
]
CqtrOption = Annotated[
    bool, typer.Option("--cqtr", help="Zoom in for more small objects. Several times slower.")
]
CqtrPaperOption = Annotated[bool, typer.Option("--cqtr-paper", help="CQTR as published. Implies --cqtr.")]
CalibrationOption = Annotated[
    Path | None,
    typer.Option(
        dir_okay=False,
        help="CQTR's calibration: loaded if it exists, else made from the input. Implies --cqtr.",
    ),
]
TilesOption = Annotated[
    bool, typer.Option("--tiles", help="Also detect in overlapping tiles of large images.")
]
TileSizeOption = Annotated[int | None, typer.Option(help="A tile's side in pixels. Implies --tiles.")]
ClassMapOption = Annotated[
    str | None, typer.Option(metavar="A=B,...", help="Count the model's class A as the dataset's class B.")
]
MaxDetectionsOption = Annotated[
    int, typer.Option(min=10, help="The limit on detections in one image. Ours keep at least 300.")
]


def parse_class_map(text: str | None) -> dict[str, str]:
    """Parse `truck=car,bus=car`."""
    pairs = [[name.strip() for name in pair.split("=")] for pair in (text or "").split(",") if pair.strip()]
    if any(len(pair) != 2 or not all(pair) for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise typer.BadParameter(
            "expected pairs such as truck=car,bus=car, with each model class once.", param_hint="--class-map"
        )
    return dict(pairs)


def get_dataset_paths(data: str | None, images: Iterable[Path] | None) -> list[Path]:
    """Return the paths that belong to a dataset. A label file has its images and lists beside it."""
    if data is None:
        return []
    from cascade_hqp.data.loading import parse_source

    path = Path(parse_source(data)[0])
    return [path, *([path.parent] if path.is_file() else []), *(images or [])]


@dataclass(frozen=True, kw_only=True)
class DetectorOptions:
    """The options that determine the detections. `expand_detector_options` adds them to a command."""

    model: str | None = None
    classes: ClassesOption = None
    sam: SamOption = None
    cqtr: CqtrOption = False
    cqtr_paper: CqtrPaperOption = False
    calibration: CalibrationOption = None
    tiles: TilesOption = False
    tile_size: TileSizeOption = None
    max_detections: MaxDetectionsOption = 100

    def __post_init__(self) -> None:
        if self.uses_cqtr and self.uses_tiles:
            raise typer.BadParameter("CQTR and tiles both zoom in. Choose one.")

    @property
    def uses_cqtr(self) -> bool:
        return self.cqtr or self.cqtr_paper or self.calibration is not None

    @property
    def uses_tiles(self) -> bool:
        return self.tiles or self.tile_size is not None

    def load_detector(self, device: str | None, calibration_images: Iterable[Any]) -> "Detector":
        """Load the model, inside CQTR or tiling if requested. `calibration_images` is consumed lazily."""
        import cascade_hqp  # Each name loads its module on first use.

        detector = cascade_hqp.Detector.from_pretrained(
            self.model, device, classes=self.classes, use_sam=self.sam, max_detections=self.max_detections
        )
        if self.uses_tiles:
            return cascade_hqp.TiledDetector(detector, tile_size=self.tile_size)
        if not self.uses_cqtr:
            return detector
        settings = cascade_hqp.CqtrSettings.paper() if self.cqtr_paper else cascade_hqp.CqtrSettings()
        max_detections = max(self.max_detections, settings.max_detections)
        cqtr_detector = cascade_hqp.CqtrDetector(detector, settings=settings, max_detections=max_detections)
        if self.calibration and self.calibration.exists():
            cqtr_detector.load_calibration(self.calibration)
        elif self.calibration:
            cqtr_detector.calibrate(calibration_images)
            cqtr_detector.save_calibration(self.calibration)
            print_message(f"Saved the calibration to {self.calibration}", stderr=True)
        return cqtr_detector


def expand_detector_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the keyword-only `detector_options` parameter of `command` with an option for each of its fields.

    `model` is left to `command`. If `command` declares a parameter with a field's name, it sets that field too.
    """
    declared = inspect.signature(command).parameters
    fields = inspect.signature(DetectorOptions).parameters
    added = {name: field for name, field in fields.items() if name != "model" and name not in declared}
    parameters: list[inspect.Parameter] = []
    for parameter in declared.values():
        parameters += added.values() if parameter.name == "detector_options" else [parameter]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        detector_options = DetectorOptions(**{name: arguments[name] for name in fields if name in arguments})
        other_arguments = {name: value for name, value in arguments.items() if name not in added}
        command(detector_options=detector_options, **other_arguments)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
