"""Recall and speed of the proposal presets, beside `segment_anything` on the same ViT-B weights.

python -m scripts.benchmarks.proposals VOC2007=fast COCO=fast,thorough --plot proposals.png

Recall is measured on each dataset's test or validation split, through the cache. Times are never cached.
The baseline runs on the first images of the first dataset, and takes minutes for each on a CPU.
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from matplotlib.figure import Figure
from PIL import Image
from segment_anything import SamAutomaticMaskGenerator, sam_model_registry
from torchvision.ops import box_iou

import cascade_hqp as hqp
from cascade_hqp.core.devices import get_fastest_dtype, resolve_device
from cascade_hqp.data.schema import get_ground_truths
from cascade_hqp.data.splits import EVALUATION_SPLITS, select_split
from cascade_hqp.io.images import load_image
from cascade_hqp.metrics.recall import compute_best_ious
from cascade_hqp.proposals.column import proposals_from_cell
from cascade_hqp.proposals.dataset import iterate_image_sources, measure_coverage
from cascade_hqp.proposals.sam.weights import load_sam, to_transformers_key
from cascade_hqp.proposals.settings import PRESETS

VIT_B = "facebook/sam-vit-base"
BASELINE_SETTINGS = replace(
    PRESETS["paper"],
    model=VIT_B,
    scales=(hqp.Scale(1024, 32 * 32),),
    min_predicted_iou=0.88,
    min_stability=0.95,
)


def time_call(run: Callable[[], Any], image_count: int) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return (time.perf_counter() - start) / image_count, result


def time_proposer(settings: hqp.ProposalSettings, images: Sequence[Any]) -> tuple[float, list[torch.Tensor]]:
    proposer = hqp.SamProposer(settings, cache=False)
    hqp.SamProposer(replace(settings, scales=(hqp.Scale(384, 32),), method="ranked"), cache=False)(
        Image.new("RGB", (64, 48))
    )
    proposer.sam.clear_embedding_cache()
    runs = [time_call(partial(proposer, image), 1) for image in images]
    return statistics.median(seconds for seconds, _ in runs), [
        proposals.boxes_xyxy for _, (proposals,) in runs
    ]


def time_baseline(images: Sequence[Any], dtype: torch.dtype) -> tuple[float, list[torch.Tensor]]:
    sam = sam_model_registry["vit_b"]()
    weights = load_sam(VIT_B).state_dict()
    device = resolve_device()
    sam.load_state_dict({key: weights[to_transformers_key(key)] for key in sam.state_dict()})
    generator = SamAutomaticMaskGenerator(sam.to(device))
    if dtype != torch.float32:  # Its best setting: half precision inside the network, and no dense output.
        generator.output_mode = "uncompressed_rle"
        generator.points_per_batch = 512
        for part in (sam.image_encoder, sam.mask_decoder):
            part.forward = torch.autocast(device.type, dtype)(part.forward)
        sam.mask_decoder.register_forward_hook(lambda *call: tuple(x.float() for x in call[-1]))

    def generate_boxes(image: Any) -> torch.Tensor:
        boxes_xywh = (mask["bbox"] for mask in generator.generate(np.asarray(load_image(image))))
        return (
            torch.tensor([[x, y, x + w + 1, y + h + 1] for x, y, w, h in boxes_xywh]).float().reshape(-1, 4)
        )

    return time_call(lambda: [generate_boxes(image) for image in images], len(images))


def measure_recall(
    dataset: Dataset, settings: hqp.ProposalSettings, timed_image_count: int
) -> dict[str, float]:
    dataset = hqp.add_proposals(dataset, hqp.SamProposer(settings))
    coverage = measure_coverage(dataset)
    pairs = zip(dataset["proposals"], get_ground_truths(dataset), strict=True)
    small_object_ious = torch.cat(
        [
            compute_best_ious(proposals_from_cell(cell).boxes_xyxy, ground_truth[ground_truth.area < 32**2])
            for cell, ground_truth in pairs
        ]
    )
    row = {f"R@{iou}": recall for iou, recall in coverage.recall.items()}
    row |= {"R@0.5, small": (small_object_ious >= 0.5).float().mean().item(), "Boxes": coverage.mean_count}
    return row | {
        "Seconds": time_proposer(settings, list(iterate_image_sources(dataset.take(timed_image_count))))[0]
    }


def compare_with_baseline(images: Sequence[Any]) -> None:
    fastest_dtype = get_fastest_dtype(resolve_device())
    runs = {name: time_proposer(PRESETS[name], images) for name in ("sparse", "fast", "thorough")}
    runs[f"`paper` method at the peer's settings, {fastest_dtype}"] = time_proposer(
        replace(BASELINE_SETTINGS, precision="fast"), images
    )
    runs["The same, float32"] = time_proposer(BASELINE_SETTINGS, images)
    best_baseline = time_baseline(images, torch.float32)
    runs["`segment_anything`, its defaults"] = best_baseline
    seconds, reference = best_baseline
    if resolve_device().type != "cpu":  # On a CPU, bfloat16 saves it a tenth and loses half of its boxes.
        best_baseline = time_baseline(images, fastest_dtype)
        runs[f"`segment_anything`, {fastest_dtype}"] = best_baseline
    print(
        "\n| Method | Seconds a photo | Against its defaults | Against its best | Its boxes found at IoU 0.9 |"
    )
    print("|---|--:|--:|--:|--:|")
    for name, (method_seconds, boxes) in runs.items():
        is_recovered = torch.cat(
            [box_iou(a, b).amax(1) >= 0.9 for a, b in zip(reference, boxes, strict=True)]
        )
        ratios = f"{seconds / method_seconds:.1f}x | {best_baseline[0] / method_seconds:.1f}x"
        print(
            f"| {name} | {method_seconds:.2f} | {ratios} | {int(is_recovered.sum())} of {len(is_recovered)} |"
        )


def plot_recall(rows: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Seconds a photo", ylabel="Recall at IoU 0.5")
    for data, variants in rows.items():
        points = {name: (row["Seconds"], row["R@0.5"]) for name, row in variants.items()}
        axes.plot(*zip(*points.values(), strict=True), marker="o", label=data)
        for name, point in points.items():
            axes.annotate(name, point, xytext=(0, 6), textcoords="offset points", ha="center", fontsize=8)
    axes.margins(0.1)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="+", metavar="DATA=PRESET,...", help=f"presets: {', '.join(PRESETS)}")
    parser.add_argument("--timed-photos", type=int, default=3)
    parser.add_argument("--peer-photos", type=int, default=2, help="0 skips the baseline")
    parser.add_argument("--limit", type=int, help="use only the first photos of each dataset")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()

    rows: dict[str, dict[str, dict[str, float]]] = {}
    images: list[Any] = []
    print(
        "| Data | Preset | R@0.3 | R@0.5 | R@0.7 | R@0.5, small | Boxes | Seconds a photo |\n|---|---|"
        + "--:|" * 6
    )
    for job in args.jobs:
        source, _, presets = job.rpartition("=")
        dataset = select_split(hqp.load_detection_dataset(source), None, preferred_splits=EVALUATION_SPLITS)
        dataset = dataset.select(range(len(dataset))[: args.limit])
        images = images or list(iterate_image_sources(dataset.take(args.peer_photos)))
        for preset in presets.split(","):
            settings = replace(PRESETS[preset], model=VIT_B)
            row = measure_recall(dataset, settings, args.timed_photos)
            rows.setdefault(Path(source).name, {})[preset] = row
            print(
                f"| {Path(source).name} | {preset} |",
                *(f"{value:.3g} |" for value in row.values()),
                flush=True,
            )
    print(f"\nPeak memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
    if args.plot:
        plot_recall(rows, args.plot)
    if images:
        compare_with_baseline(images)


if __name__ == "__main__":
    main()
