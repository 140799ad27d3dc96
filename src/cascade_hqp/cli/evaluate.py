"""`cascade-hqp evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cascade_hqp.cli import detector_options as shared
from cascade_hqp.cli import options
from cascade_hqp.cli.terminal import print_message
from cascade_hqp.data.formats.results_paths import find_results

if TYPE_CHECKING:
    from datasets import DatasetDict

    from cascade_hqp.evaluation import Evaluation


@shared.expand_detector_options
def evaluate(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="[MODEL]... DATA",
            help="Detectors or their saved results, then a dataset. With --classes, MODEL defaults to OWL-ViT.",
        ),
    ],
    *,
    detector_options: shared.DetectorOptions,
    split: Annotated[
        str | None, typer.Option(help="Default: the first with labels of test, validation and train.")
    ] = None,
    include_training_images: Annotated[
        bool,
        typer.Option("--include-training-images", help="Also score images that the model was trained on."),
    ] = False,
    include_model_labels: Annotated[
        bool, typer.Option("--include-model-labels", help="Also score images whose labels a model made.")
    ] = False,
    images: options.ImagesOption = None,
    crowds_as_objects: options.CrowdsAsObjectsOption = False,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the scores to this file.")] = None,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Write a report to this file.")] = None,
    save_results: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the detections to this file, as COCO results.")
    ] = None,
    class_map: shared.ClassMapOption = None,
    threshold: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The score at which mistakes are counted. AP uses none."),
    ] = None,
    limit: options.LimitOption = None,
    batch_size: options.DeviceBatchSizeOption = None,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Score a detector, or its saved results, on a dataset. Given several, compare them with the first."""
    *models, data = sources
    classes = detector_options.classes
    calibration = detector_options.calibration
    _validate_models(
        models, has_classes=bool(classes), has_single_model_outputs=any([html, save_results, calibration])
    )
    settings: dict[str, Any] = {
        "class_map": shared.parse_class_map(class_map),
        "threshold": threshold,
        "max_detections": detector_options.max_detections,
        "limit": limit,
        "include_training_images": include_training_images,
        "include_model_labels": include_model_labels,
    }
    has_only_results = bool(models) and all(find_results(Path(model)) for model in models)
    if has_only_results and (classes or detector_options.uses_cqtr or detector_options.uses_tiles):
        raise typer.BadParameter("--classes, CQTR and tiles need a model, not a results file.")

    from cascade_hqp.cli.evaluate_output import report_comparison, report_evaluation
    from cascade_hqp.data.loading import load_detection_dataset
    from cascade_hqp.evaluation.scoring import is_evaluation_file
    from cascade_hqp.io.outputs import prepare_outputs

    prepare_outputs(
        [json, html, save_results, calibration if calibration and not calibration.exists() else None],
        inputs=[*models, calibration, *shared.get_dataset_paths(data, images)],
        overwrite=overwrite,
        is_earlier_output=is_evaluation_file,
    )
    splits = load_detection_dataset(data, images=images, crowds_as_objects=crowds_as_objects)
    evaluations = _evaluate_models(
        models, _filter_splits(splits, split), detector_options, settings, device, batch_size
    )
    if len(evaluations) > 1:
        report_comparison(evaluations, data, json)
    else:
        ((model, evaluation),) = evaluations.items()
        report_evaluation(evaluation, f"{model} on {data}", json, html, save_results)
    for path in filter(None, (json, save_results, html)):
        print_message(f"Saved {path}")


def _validate_models(models: Sequence[str], *, has_classes: bool, has_single_model_outputs: bool) -> None:
    if not models and not has_classes:
        raise typer.BadParameter("expected a model and a dataset, as in: evaluate runs/model data/")
    if len(set(models)) < len(models):
        raise typer.BadParameter("expected different models to compare, but one is given twice.")
    if len(models) > 1 and has_single_model_outputs:
        raise typer.BadParameter("--html, --save-results and --calibration take one model, not several.")


def _filter_splits(splits: "DatasetDict", name: str | None) -> "DatasetDict":
    """Return `splits` with only the split `name`, if one is given."""
    from cascade_hqp.data.splits import select_split

    if name is None:
        return splits
    dataset = select_split(splits, name, preferred_splits=())
    return type(splits)({key: rows for key, rows in splits.items() if rows is dataset})


def _evaluate_models(
    models: Sequence[str],
    splits: "DatasetDict",
    detector_options: shared.DetectorOptions,
    settings: Mapping[str, Any],
    device: str | None,
    batch_size: int | None,
) -> dict[str, "Evaluation"]:
    """Evaluate each of `models`, or else the default model, on one split."""
    from cascade_hqp.evaluation.scoring import evaluate_results
    from cascade_hqp.evaluation.selection import rank_splits

    evaluations = {}
    for model in models:  # Saved results come first, because their images decide the split.
        results = find_results(Path(model))
        if results:
            evaluations[model] = evaluate_results(results, splits, **settings)
            splits = _filter_splits(splits, evaluations[model].scores["split"])
    names: Sequence[str | None] = (
        [model for model in models if model not in evaluations] if models else [None]
    )
    for name in names:
        from cascade_hqp.evaluation.inference import evaluate_detector
        from cascade_hqp.prediction.calibration_samples import sample_dataset

        detector = replace(detector_options, model=name).load_detector(
            device, sample_dataset(splits[rank_splits(splits)[0]])
        )
        evaluations[name or str(detector.name)] = evaluate_detector(
            detector, splits, batch_size=batch_size, **settings
        )
        del detector  # Free its memory before the next one loads.
    return {model: evaluations[model] for model in models or evaluations}
