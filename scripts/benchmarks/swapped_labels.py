"""How many swapped classes the label check of `teach` finds, without SAM or a detector.

    python -m scripts.benchmarks.swapped_labels TASKS [--split test] [--images 12 30] [--trials 20]

Each box is embedded once, so a trial takes a second. Errors are planted as in `scripts.benchmarks.teach`, which also
measures missing boxes and the right images that are flagged for them. A task with a single class is skipped.
"""

import argparse
import statistics
import tempfile
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np

from cascade_hqp import load_detection_dataset
from cascade_hqp.core.devices import resolve_device
from cascade_hqp.metrics.swapped_labels import find_swapped_labels
from cascade_hqp.teach.crop_embedder import CropEmbedder
from scripts.benchmarks.teach import GroundTruthByName, copy_images, plant_errors


def run_trial(
    ground_truth: GroundTruthByName, embeddings: dict[str, np.ndarray], random: Random
) -> Counter[str]:
    """Plant errors, and count the swaps that are found and the right images that are flagged."""
    swapped, removed = plant_errors(ground_truth, random)
    records, labels, image_indices, swapped_rows = [], [], [], []
    for image_index, (name, boxes) in enumerate(ground_truth.items()):
        for box_index, box in enumerate(boxes):
            if box == removed.get(name):
                continue
            is_swapped = name in swapped and box.id == swapped[name].id
            if is_swapped:
                swapped_rows.append(len(labels))
            records.append(embeddings[name][box_index])
            labels.append(swapped[name].category if is_swapped else box.category)
            image_indices.append(image_index)
    result = find_swapped_labels(
        np.array(records), np.array(labels), np.array(image_indices), max(labels) + 1
    )
    names = list(ground_truth)
    flagged_names = {names[image_indices[row]] for row in result.classes_by_row}
    right_names = ground_truth.keys() - swapped.keys() - removed.keys()
    return Counter(
        swapped=len(swapped_rows),
        swapped_found=sum(row in result.classes_by_row for row in swapped_rows),
        right=len(right_names),
        right_flagged=len(right_names & flagged_names),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--split", default="train")
    parser.add_argument("--images", type=int, nargs="+", default=[12, 30])
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    embedder = CropEmbedder("base", resolve_device(None))
    rates_by_size = defaultdict(list)
    for task in sorted(path for path in options.tasks.iterdir() if path.is_dir()):
        dataset = load_detection_dataset(task)[options.split]
        with tempfile.TemporaryDirectory() as work_directory:
            image_directory = Path(work_directory, "images")
            ground_truth = copy_images(dataset.take(min(max(options.images), len(dataset))), image_directory)
            if len({box.category for boxes in ground_truth.values() for box in boxes}) < 2:
                continue
            embeddings = {
                name: embedder.embed_boxes(image_directory / name, [box.xyxy for box in boxes])
                for name, boxes in ground_truth.items()
                if boxes
            }
        for image_count in options.images:
            subset = dict(islice(ground_truth.items(), image_count))
            counts = sum(
                (run_trial(subset, embeddings, Random(seed)) for seed in range(options.trials)), Counter()
            )
            found, flagged = (
                counts["swapped_found"] / counts["swapped"],
                counts["right_flagged"] / counts["right"],
            )
            rates_by_size[image_count].append((found, flagged))
            print(f"{task.name}, {len(subset)} images: found {found:.1%}, flagged {flagged:.1%}", flush=True)
    for image_count, rates in rates_by_size.items():
        found, flagged = map(statistics.mean, zip(*rates, strict=True))
        print(f"Mean of {len(rates)} tasks, {image_count} images: found {found:.1%}, flagged {flagged:.1%}")


if __name__ == "__main__":
    main()
