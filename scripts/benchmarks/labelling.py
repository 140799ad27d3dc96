"""Measure `label` against true boxes and beside Transformers, and time pasting. Prints Markdown tables.

python -m scripts.benchmarks.labelling labels VOC2007 --photos 200   # label's output against the true labels
python -m scripts.benchmarks.labelling detector VOC2007              # the annotator's own mAP on val
python -m scripts.benchmarks.labelling student TASK --out runs/task  # detectors trained on its labels
python -m scripts.benchmarks.labelling speed VOC2007
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from datasets import Dataset
from PIL import Image
from tqdm.auto import tqdm
from transformers import AutoProcessor, pipeline

from cascade_hqp import (
    Detector,
    TrainingSettings,
    label_photos,
    load_detection_dataset,
    paste_objects,
    train_detector,
)
from cascade_hqp.core.devices import get_fastest_dtype
from cascade_hqp.data.schema import class_names, get_ground_truths, iterate_undecoded_rows
from cascade_hqp.data.splits import EVALUATION_SPLITS, select_split
from cascade_hqp.detector.open_vocabulary.detector import DEFAULT_MODEL
from cascade_hqp.io.images import load_image
from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.metrics.matching import match_detections
from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.structures.boxes import to_box_tensor, xywh_to_xyxy
from cascade_hqp.structures.detections import Detections
from cascade_hqp.synthesis.signs import draw_road_signs
from scripts.benchmarks.few_shot import score_detector

app = typer.Typer(help=__doc__, add_completion=False)


@app.command("labels")
def score_labels(data: str, split: str = "train", photos: int = 200, annotator: str = DEFAULT_MODEL) -> None:
    """Label the first photos of a split in three ways, and score each against the true labels at IoU 0.5."""
    dataset = _load_first_images(data, split, photos)
    model = Detector.from_pretrained(annotator, classes=class_names(dataset))
    methods: dict[str, dict[str, Any]] = {
        f"--threshold {model.score_threshold}": {"threshold": model.score_threshold},
        "--verifier none": {"verifier": None},
        "Default": {},
    }
    print("| Method | Precision | Recall | F1 | Mean F1 of the classes | Recall with doubtful boxes |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        directory = _save_images(dataset, Path(name, "photos"))
        for index, (method, options) in enumerate(methods.items()):
            label_photos(directory, out=Path(name, str(index)), annotator=model, **options)
            scores = _score_labels(load_detection_dataset(Path(name, str(index)))["train"], dataset)
            print(f"| {method} | " + " | ".join(f"{100 * score:.1f}" for score in scores) + " |")


@app.command("detector")
def score_annotator(data: str, photos: int = 800, annotator: str = DEFAULT_MODEL) -> None:
    """The annotator scored as a detector, on the first photos of val."""
    dataset = _load_first_images(data, "validation", photos)
    model = Detector.from_pretrained(annotator, classes=class_names(dataset))
    rows = tqdm(iterate_undecoded_rows(dataset), total=len(dataset), disable=None)
    detections = [model.confident(model(row["image"])[0], 0.005) for row in rows]
    scores = score_detections(detections, get_ground_truths(dataset), class_names(dataset))
    print({name: round(100 * scores[name], 1) for name in ("voc07_map50", "ap", "ap75")})


@app.command("student")
def score_students(data: str, out: Annotated[Path, typer.Option()], annotator: str = DEFAULT_MODEL) -> None:
    """Label the photos of train, learn from that alone, and score each model on all classes of the test split."""
    splits = load_detection_dataset(data)
    test = select_split(splits, None, preferred_splits=EVALUATION_SPLITS)
    model = Detector.from_pretrained(annotator, classes=class_names(test))
    label_photos(_save_images(splits["train"], out / "photos"), out=out / "labelled", annotator=model)
    print("| | AP |\n|---|--:|")
    print(f"| The annotator | {100 * score_detector(model, test)['ap']:.1f} |")
    for name in ("quick", "train"):
        directory = train_detector(
            out / "labelled", out / name, TrainingSettings(quick=name == "quick")
        ).directory
        print(
            f"| {name} | {100 * score_detector(Detector.from_pretrained(directory), test)['ap']:.1f} |",
            flush=True,
        )


@app.command("speed")
def measure_speed(
    data: str, photos: int = 20, pipeline_photos: int = 2, annotator: str = DEFAULT_MODEL
) -> None:
    """Photos a second with the annotator loaded and warm, and pasted scenes a second from start to end."""
    dataset = _load_first_images(data, "validation", photos)
    images = [load_image(row["image"]) for row in iterate_undecoded_rows(dataset)]
    hqp_detector = Detector.from_pretrained(annotator, classes=class_names(dataset))
    phrases = hqp_detector.phrases or []
    threshold = hqp_detector.score_threshold
    device = hqp_detector.device
    # The baselines use the same dtype as `Detector`.
    baseline = pipeline(
        "zero-shot-object-detection", annotator, device=device, dtype=get_fastest_dtype(device)
    )
    processor = AutoProcessor.from_pretrained(annotator)

    @torch.inference_mode()
    def run_model_directly(image: Image.Image) -> Any:
        inputs = processor(images=image, text=[phrases], padding=True, return_tensors="pt")
        outputs = baseline.model(**inputs.to(device, baseline.dtype))
        return processor.post_process_grounded_object_detection(
            outputs, threshold=threshold, target_sizes=[image.size[::-1]]
        )

    baseline(images[0], candidate_labels=phrases[:1])
    rates = {
        "cascade-hqp": _measure_throughput(hqp_detector, images, warm_up=True),
        "Transformers' pipeline": _measure_throughput(
            lambda image: baseline(image, candidate_labels=phrases, threshold=threshold),
            images[:pipeline_photos],
            warm_up=False,
        ),
        "Transformers' model and processor, all classes in one call": _measure_throughput(
            run_model_directly, images, warm_up=True
        ),
    }
    print(f"| {len(phrases)} classes, {torch.get_num_threads()} threads | Photos a second |\n|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.2f} |")
    paste_throughput = _measure_paste_throughput()
    print("\n| Pasting | Scenes a second |\n|---|---|")
    print(f"| Signs on drawn backgrounds | {paste_throughput:.0f} |")


def _load_first_images(data: str, split: str, image_count: int) -> Dataset:
    dataset = select_split(load_detection_dataset(data), split, preferred_splits=())
    return dataset.select(range(min(image_count, len(dataset))))


def _save_images(dataset: Dataset, directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for index, row in enumerate(iterate_undecoded_rows(dataset)):
        load_image(row["image"]).save(directory / f"{index:08d}.bmp")
    return directory


def _score_labels(labelled: Dataset, dataset: Dataset) -> list[float]:
    """Return precision, recall, F1, mean F1 over the classes with objects, and recall with ignore regions."""
    with_ignore_regions = []
    label_detections = []
    for cell in labelled["objects"]:
        boxes = xywh_to_xyxy(to_box_tensor(cell["bbox"]))
        classes = torch.tensor(cell["category"]).long()
        with_ignore_regions.append(Detections(boxes, torch.tensor(cell["score"]), classes))
        label_detections.append(with_ignore_regions[-1][~torch.tensor(cell["iscrowd"]).bool()])
    ground_truths = get_ground_truths(dataset)
    results = FlattenedResults.from_images(label_detections, ground_truths)
    matches = match_detections(results)
    true_positives, predicted, objects = (
        torch.from_numpy(classes).bincount(minlength=len(class_names(dataset)))
        for classes in (
            results.detections.labels[matches.object_indices >= 0],
            results.detections.labels[matches.ranking],
            results.ground_truth.labels[results.ground_truth.is_evaluated],
        )
    )
    scores = [
        true_positives.sum() / predicted.sum().clamp(min=1),
        true_positives.sum() / objects.sum(),
        2 * true_positives.sum() / (predicted + objects).sum(),
        (2 * true_positives / (predicted + objects))[objects > 0].mean(),
        int(
            (
                match_detections(
                    FlattenedResults.from_images(with_ignore_regions, ground_truths)
                ).object_indices
                >= 0
            ).sum()
        )
        / objects.sum(),
    ]
    return [float(score) for score in scores]


def _measure_throughput(
    process_image: Callable[[Image.Image], Any], images: Sequence[Image.Image], *, warm_up: bool
) -> float:
    if warm_up:
        process_image(images[0])
    start = time.perf_counter()
    for image in images:
        process_image(image)
    return len(images) / (time.perf_counter() - start)


def _measure_paste_throughput(count: int = 512) -> float:
    signs = draw_road_signs()
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        paste_objects(signs, Path(directory), count=count)
        return count / (time.perf_counter() - start)


if __name__ == "__main__":
    app()
