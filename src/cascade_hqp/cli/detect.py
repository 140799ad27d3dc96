"""`cascade-hqp detect`."""

from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cascade_hqp.cli import detector_options as shared
from cascade_hqp.cli import options
from cascade_hqp.cli.terminal import print_message

if TYPE_CHECKING:
    from cascade_hqp.detector import Detector, Prediction
    from cascade_hqp.prediction.coco_ids import CocoIds


class ResultFormat(StrEnum):
    JSONL = "jsonl"
    COCO = "coco"
    CSV = "csv"


@shared.expand_detector_options
def detect(
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Images, videos or directories.")],
    model: Annotated[
        str | None, typer.Option(help="Any detector. Default: the starter, or OWL-ViT with --classes.")
    ] = None,
    *,
    detector_options: shared.DetectorOptions,
    out: Annotated[
        Path | None,
        typer.Option(help="The output directory. Default: a new one, detections, detections-2, ..."),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="The lowest score. Default: the model's own.")
    ] = None,
    masks: Annotated[bool, typer.Option("--masks", help="Outline each object with SAM.")] = False,
    output_format: Annotated[
        ResultFormat,
        typer.Option("--format", help="JSON Lines, COCO results, or CSV with a row for each box."),
    ] = ResultFormat.JSONL,
    ids_from: Annotated[
        str | None, typer.Option(metavar="DATA", help="Write COCO results with this dataset's ids.")
    ] = None,
    split: Annotated[str | None, typer.Option(help="The split of --ids-from. Default: all.")] = None,
    images: options.ImagesOption = None,
    class_map: shared.ClassMapOption = None,
    draw: Annotated[bool, typer.Option(help="Save each input with its boxes drawn.")] = True,
    stride: Annotated[int, typer.Option(min=1, help="Use every Nth frame of a video.")] = 1,
    batch_size: options.DeviceBatchSizeOption = None,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Find objects in images, directories and videos."""
    if ids_from is None and (split or images or class_map):
        raise typer.BadParameter("--split, --images and --class-map need --ids-from.")
    if ids_from is not None and output_format is ResultFormat.CSV:
        raise typer.BadParameter("--ids-from writes COCO results, so it excludes --format csv.")
    parsed_class_map = shared.parse_class_map(class_map)

    from cascade_hqp.io.output_names import find_unused_path
    from cascade_hqp.io.sources import find_inputs
    from cascade_hqp.prediction.calibration_samples import sample_files
    from cascade_hqp.prediction.output_directory import DetectionDirectory
    from cascade_hqp.prediction.results_file import RESULTS_FORMATS

    files = find_inputs(inputs)
    out = out or find_unused_path(Path("detections"))
    is_coco = ids_from is not None or output_format is ResultFormat.COCO
    output_format = ResultFormat.COCO if is_coco else output_format
    predict_options: dict[str, Any] = {"threshold": threshold, "masks": masks, "stride": stride}
    output_options = {
        "format": output_format.value,
        "draw": draw,
        "ids_from": ids_from,
        "split": split,
        "class_map": parsed_class_map,
    }
    dataset_paths = shared.get_dataset_paths(ids_from, images)
    output_directory = DetectionDirectory(
        out,
        files,
        {"inputs": inputs} | asdict(detector_options) | predict_options | output_options,
        results_format=RESULTS_FORMATS[output_format],
        draw=draw,
        overwrite=overwrite,
        protected_paths=filter(None, [model, detector_options.calibration, *dataset_paths]),
    )
    detector = detector_options.load_detector(device, sample_files(files, stride))
    ids = _get_coco_ids(files, detector, ids_from, images, split, parsed_class_map) if is_coco else None
    printer = _PredictionPrinter(files, detection_limit=None if threshold == 0 else detector.detection_limit)
    try:
        with printer.progress:
            output_directory.write_detections(
                detector,
                ids,
                on_prediction=printer.print_prediction,
                on_error=_print_error,
                batch_size=batch_size,
                **predict_options,
            )
    except KeyboardInterrupt:
        print_message(
            f"Stopped. The results so far are in {out}. To resume, repeat the command with --out {out}",
            stderr=True,
        )
        raise

    printer.warn_about_limit()
    min_score = detector.score_threshold if threshold is None else threshold
    print_message(
        f"Found {output_directory.detection_count:,} with a score of {min_score:.2f} or more. Saved to {out}"
    )
    if output_directory.failure_count:
        _print_error(
            f"{output_directory.failure_count:,} of {len(files):,} files could not be read; see above."
        )
        raise typer.Exit(1)


def _get_coco_ids(
    files: Sequence[Path],
    detector: "Detector",
    data: str | None,
    images: list[Path] | None,
    split: str | None,
    class_map: dict[str, str],
) -> "CocoIds":
    from cascade_hqp.data.loading import load_detection_dataset
    from cascade_hqp.data.problems import format_truncated_list
    from cascade_hqp.data.splits import select_split
    from cascade_hqp.prediction.coco_ids import CocoIds

    if data is None:
        return CocoIds.from_detector(files, detector)
    splits = load_detection_dataset(data, images=images)
    selected_splits = [select_split(splits, split, preferred_splits=())] if split else list(splits.values())
    ids = CocoIds.from_dataset(files, detector, selected_splits, class_map)
    unmatched_classes = ids.class_mapping.only_in_model if ids.class_mapping else []
    if unmatched_classes:
        print_message(
            f"Left out, as the dataset lacks them: {format_truncated_list(unmatched_classes, limit=10)}",
            stderr=True,
        )
    return ids


class _PredictionPrinter:
    """Prints each prediction, and counts those that reach `detection_limit`."""

    def __init__(self, files: Sequence[Path], *, detection_limit: int | None) -> None:
        from tqdm.auto import tqdm

        from cascade_hqp.io.sources import is_video

        total = None if any(map(is_video, files)) else len(files)
        self.progress = tqdm(total=total, unit="image", leave=False, disable=None)
        self._prints_boxes = total == 1
        self._detection_limit = detection_limit
        self._saturated_image_count = 0

    def print_prediction(self, prediction: "Prediction") -> None:
        self.progress.update()
        if self._detection_limit is not None and len(prediction) >= self._detection_limit:
            self._saturated_image_count += 1
        print_message(prediction.format_summary())
        if self._prints_boxes:
            width = max(map(len, prediction.names), default=0)
            arrays = prediction.arrays
            for name, score, box in zip(
                prediction.names, arrays.scores.tolist(), arrays.boxes_xyxy.tolist(), strict=True
            ):
                print_message(f"  {name:<{width}}  {score:.2f}  {[round(value) for value in box]}")

    def warn_about_limit(self) -> None:
        if self._saturated_image_count:
            print_message(
                f"{self._saturated_image_count:,} of the images reached the model's limit of "
                f"{self._detection_limit:,} detections. To find the rest, raise --max-detections above "
                f"{self._detection_limit} or add --tiles.",
                stderr=True,
            )


def _print_error(error: object) -> None:
    print_message(f"Error: {error}", stderr=True)
