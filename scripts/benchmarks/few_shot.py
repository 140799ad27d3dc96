"""Detectors from a few labelled images: ours beside YOLO12n and DETR, both fine-tuned from COCO.

    python -m scripts.benchmarks.few_shot TASKS --out runs/few-shot --images 10 60 --yolo12 yolo12n.pt

TASKS has a directory for each task, with a `train` and a `test` split. A task of N images is the first N of `train`;
a method that ends in `-unlabelled` also gets the others, without their labels. Every run has one thread, and its time
is CPU time. It excludes start-up, and SAM's proposals for the labelled images, which fill a cache first.
Results are saved in --out, so a repeated command measures only what is missing.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

import cascade_hqp as hqp
from cascade_hqp.core.devices import resolve_device
from cascade_hqp.data.classes import reindex_classes
from cascade_hqp.data.schema import get_ground_truths, get_image_sizes, iterate_undecoded_rows
from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.matching import match_detections
from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.model.nano.processor import create_nano_processor
from cascade_hqp.prediction.dataset_inference import predict_dataset
from cascade_hqp.structures.detections import GroundTruth
from cascade_hqp.training.initialization import initialize_detector
from cascade_hqp.training.nano.input_size import choose_input_size
from cascade_hqp.training.nano.sources import AnnotatedImage, SourceImages, read_annotated_images
from cascade_hqp.training.nano.unlabelled import compute_draw_weights, generate_pseudo_labels
from scripts.benchmarks import peers, yolo12

DEFAULT_METHODS = ("quick", "train", "nano", "yolo12n", "yolo12n-ultralytics")
METHODS = (
    *DEFAULT_METHODS,
    "train-no-nano",
    "train-unlabelled",
    "nano-unlabelled",
    "yolo12n-unlabelled",
    "detr",
)
COLUMNS = {
    "ap": "AP",
    "ap50": "AP50",
    "f1": "F1",
    "best_f1": "Best F1",
    "ap_without_sam": "AP without SAM",
    "seconds": "Core-seconds",
}
YOLO12_STEPS = 400, 600, 1500  # For up to 10 images, up to 100, and more.

Result = dict[str, float]


def compute_f1_scores(
    detections: Sequence[hqp.Detections], ground_truths: Sequence[GroundTruth], threshold: float
) -> Result:
    """Return F1 at IoU 0.5, at `threshold` and at the best threshold for these same images."""
    results = FlattenedResults.from_images(detections, ground_truths)
    matches = match_detections(results)
    hit_counts = (matches.object_indices[matches.ranking] >= 0).cumsum().tolist()
    object_count = int(results.ground_truth.is_evaluated.sum())
    f1_scores = [0.0, *(2 * hits / (rank + object_count) for rank, hits in enumerate(hit_counts, start=1))]
    kept_count = int((results.detections.scores[matches.ranking] >= threshold).sum())
    return {"f1": f1_scores[kept_count], "best_f1": max(f1_scores)}


def score_detector(detector: hqp.Detector, test: Dataset) -> Result:
    """Score on every class of `test`, whether or not the training images showed it."""
    test = reindex_classes(test, list(dict.fromkeys([*detector.class_names, *hqp.class_names(test)])))
    detections, ground_truths = predict_dataset(detector, test), get_ground_truths(test)
    scores = score_detections(detections, ground_truths, hqp.class_names(test))
    f1_scores = compute_f1_scores(detections, ground_truths, detector.score_threshold)
    return {"ap": scores["ap"], "ap50": scores["ap50"]} | f1_scores


def measure_ours(method: str, train: Dataset, others: Dataset, test: Dataset, checkpoint: Path) -> Result:
    """Train on `train` and, if the method takes them, on the images of `others` without their labels."""
    rows = iterate_undecoded_rows(others) if method.endswith("-unlabelled") else ()
    settings = hqp.TrainingSettings(
        preset="nano" if method.startswith("nano") else None,
        quick=method == "quick",
        nano=method != "train-no-nano",
        unlabelled=[row["image"]["path"] for row in rows],
    )
    _, processor = initialize_detector(hqp.TrainingSettings(), train, resolve_device())
    train = hqp.add_proposals(train, processor.proposer)
    with tempfile.TemporaryDirectory() as features:
        start_time = time.process_time()
        hqp.train_detector(train, checkpoint, settings, features=Path(features))
        seconds = time.process_time() - start_time
    detector = hqp.Detector.from_pretrained(checkpoint)
    result = score_detector(detector, test)
    result_without_sam = result
    if detector.proposal_settings is not None:
        result_without_sam = score_detector(hqp.Detector.from_pretrained(checkpoint, use_sam=False), test)
    return result | {"ap_without_sam": result_without_sam["ap"], "seconds": seconds}


def pseudo_label_others(train: Dataset, others: Dataset) -> list[AnnotatedImage]:
    """Return the images of `others` with the labels that the nano preset's teacher gives them."""
    with tempfile.TemporaryDirectory() as directory:
        settings = hqp.TrainingSettings(quick=True)
        teacher = hqp.Detector.from_pretrained(
            hqp.train_detector(train, f"{directory}/model", settings).directory
        )
        files = [Path(row["image"]["path"]) for row in iterate_undecoded_rows(others)]
        return list(generate_pseudo_labels(teacher, files, hqp.class_names(train), Path(directory, "labels")))


def train_peer(method: str, train: Dataset, others: Dataset, options: argparse.Namespace) -> hqp.Detector:
    if method == "detr":
        return peers.train_detr(train)
    input_size, _ = choose_input_size(get_ground_truths(train), get_image_sizes(train))
    input_size = max(input_size, options.yolo12_min_size)
    step_count = options.yolo12_steps or YOLO12_STEPS[(len(train) > 10) + (len(train) > 100)]
    if method == "yolo12n-ultralytics":
        return yolo12.train_with_ultralytics(
            train, options.yolo12, input_size=input_size, step_count=step_count
        )
    pseudo_labelled = pseudo_label_others(train, others) if method.endswith("-unlabelled") else []
    images = SourceImages(
        [*read_annotated_images(train), *pseudo_labelled], create_nano_processor(input_size)
    )
    return yolo12.train_on_mosaics(
        images,
        hqp.class_names(train),
        options.yolo12,
        input_size=input_size,
        step_count=step_count,
        probabilities=compute_draw_weights(len(train), len(pseudo_labelled)),
    )


def measure_method(
    method: str, task: Path, image_count: int, checkpoint: Path, options: argparse.Namespace
) -> Result:
    splits = hqp.load_detection_dataset(task)
    rows, test = range(len(splits["train"])), splits["test"]
    train, others = splits["train"].select(rows[:image_count]), splits["train"].select(rows[image_count:])
    if method.startswith(("quick", "train", "nano")):
        return measure_ours(method, train, others, test, checkpoint)
    start_time = time.process_time()
    detector = train_peer(method, train, others, options)
    return {"seconds": time.process_time() - start_time} | score_detector(detector, test)


def format_mean(results: Sequence[Result], key: str) -> str:
    if not all(key in result for result in results):
        return ""
    mean = statistics.mean(result[key] for result in results)
    if key == "seconds":
        return f"{mean:.0f}"
    return f"{mean:.2f}" if "f1" in key else f"{100 * mean:.1f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    lines = ["", *header], ["---", *["--:"] * len(header)], *rows
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--images", type=int, nargs="+", default=[10, 60])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=DEFAULT_METHODS)
    parser.add_argument("--only", nargs="+", help="these tasks")
    parser.add_argument("--yolo12", type=Path, help="yolo12n.pt; the environment needs ultralytics")
    parser.add_argument("--yolo12-min-size", type=int, default=448, help="its least input size")
    parser.add_argument("--yolo12-steps", type=int, help="by default 400 to 1,500, which need a GPU")
    options = parser.parse_args(arguments)
    if options.yolo12 is None and any(method.startswith("yolo12n") for method in options.methods):
        parser.error("yolo12n needs --yolo12.")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    torch.set_num_threads(1)
    tasks = options.only or sorted(path.name for path in options.tasks.iterdir() if path.is_dir())
    runs: dict[str, list[Result]] = {}
    for image_count, method, task in product(options.images, options.methods, tasks):
        result_file = options.out / f"{task}-{image_count}-{method}.json"
        if not result_file.exists():
            result = measure_method(
                method, options.tasks / task, image_count, result_file.with_suffix(""), options
            )
            options.out.mkdir(parents=True, exist_ok=True)
            result_file.write_text(json.dumps(result))
        runs.setdefault(f"{method}, {image_count} images", []).append(json.loads(result_file.read_text()))
    print_table(tasks, [[name, *(format_mean([x], "ap") for x in results)] for name, results in runs.items()])
    means = [[name, *(format_mean(results, key) for key in COLUMNS)] for name, results in runs.items()]
    print_table([*COLUMNS.values()], means)


if __name__ == "__main__":
    main()
