"""Compare CQTR's parts with the frozen DETR-R50 and with SAHI, and print Markdown tables.

    pip install sahi
    python -m scripts.benchmarks.cqtr COCO_DIRECTORY --aerial HIT_UAV_DIRECTORY --cache cqtr-passes

Accuracy comes from forward passes that are computed once and kept in the cache. Times never use the cache.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from cascade_hqp.detector.cqtr.settings import CqtrSettings
from cascade_hqp.detector.cqtr.tracer import Tracer
from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.structures.detections import Detections
from scripts.benchmarks.cqtr_bench.bootstrap import AREAS, compute_ap_by_area, sample_bootstrap_counts
from scripts.benchmarks.cqtr_bench.cached_tracer import CachedTracer, load_fast_detr
from scripts.benchmarks.cqtr_bench.methods import CqtrMethod, SahiMethod, Variant, build_parameter_grid
from scripts.benchmarks.cqtr_bench.scenes import BenchmarkScene, build_mosaics, load_scenes

Method = CqtrMethod | SahiMethod

PAPER = CqtrSettings.paper
IOUS = [0.5, 0.6, 0.7]
FUSION_GRID = build_parameter_grid(merge_iou=IOUS, vote_power=[1, 2])
FROZEN = CqtrMethod("Frozen model", PAPER(rescale=False))
DEFAULT = CqtrMethod("**CQTR's default**", CqtrSettings())
EVIDENCE_GRID = build_parameter_grid(merge_iou=IOUS, evidence_strength=[1, 2])
IMAGE_METHODS: list[Method] = [
    FROZEN,
    CqtrMethod("Rescaling alone", PAPER(correction="none"), build_parameter_grid(merge_iou=IOUS)),
    CqtrMethod("+ trajectory evidence", PAPER(correction="trajectory"), EVIDENCE_GRID),
    CqtrMethod(
        "+ conflict suppression",
        PAPER(correction="conflict"),
        build_parameter_grid(merge_iou=IOUS, conflict_strength=[0.5, 1]),
    ),
    CqtrMethod("+ routed: the paper's method", PAPER(), EVIDENCE_GRID, calibrated=True),
    CqtrMethod("Shrunken view, fused", CqtrSettings(zoom=False), FUSION_GRID),
    CqtrMethod("Zoom, fused", CqtrSettings(shrink=False), FUSION_GRID),
    CqtrMethod("Both, with NMS", CqtrSettings(fuse=False), build_parameter_grid(merge_iou=IOUS)),
    CqtrMethod("**Both, fused: the default**", CqtrSettings(), FUSION_GRID),
    SahiMethod(512),
]


@dataclass(frozen=True)
class MethodResult:
    """A method's `ap` for each area and resample, its input `pixels`, and the variant chosen per fold."""

    method: Method
    ap: dict[str, Tensor]
    pixels: int
    chosen: list[Variant]


def measure_method(
    method: Method, scenes: Sequence[BenchmarkScene], tracer: CachedTracer, max_detections: int
) -> MethodResult:
    """Score each fold with the variant that is best on the other. SAHI gets its best on both together."""
    images = [scene.image for scene in scenes]
    ground_truths = [scene.ground_truth for scene in scenes]
    names = [str(label) for label in range(len(tracer.detector.class_names))]
    if isinstance(method, CqtrMethod):
        method = method.with_calibrated_correction(tracer, images)
    tracer.pixel_count = 0
    results = [
        [detections[:max_detections] for detections in result]
        for result in method.detect(tracer, images, method.variants)
    ]

    def compute_fold_ap(detections: Sequence[Detections], folds: Sequence[int]) -> float:
        indices = [i for i, scene in enumerate(scenes) if scene.fold in folds]
        return (
            100
            * score_detections([detections[i] for i in indices], [ground_truths[i] for i in indices], names)[
                "ap"
            ]
        )

    def find_best_variant(*folds: int) -> int:
        return (
            max(range(len(results)), key=lambda i: compute_fold_ap(results[i], folds))
            if len(results) > 1
            else 0
        )

    variant_indices = (
        [find_best_variant(0, 1)] * 2
        if isinstance(method, SahiMethod)
        else [find_best_variant(1), find_best_variant(0)]
    )
    detections = [results[variant_indices[scene.fold]][i] for i, scene in enumerate(scenes)]
    ap = compute_ap_by_area(detections, ground_truths, sample_bootstrap_counts(len(scenes)))
    assert abs(ap["AP"][0] - compute_fold_ap(detections, (0, 1))) < 0.01, (
        "The bootstrap disagrees with the COCO evaluation."
    )
    return MethodResult(method, ap, tracer.pixel_count, [method.variants[index] for index in variant_indices])


def measure_seconds_per_image(
    rows: Sequence[MethodResult], scenes: Sequence[BenchmarkScene], cached_tracer: Tracer
) -> list[float]:
    """Time every row without a cache, after one untimed run of each pass: the first pass at a new size is slow."""
    uncached_tracer = Tracer(cached_tracer.detector)
    mean_seconds = [0.0] * len(rows)
    for scene in scenes:
        with tempfile.TemporaryDirectory() as directory:
            warmup_tracer = CachedTracer(cached_tracer.detector, Path(directory))
            for row in rows:
                row.method.detect(warmup_tracer, [scene.image], row.chosen[:1])
        for index, row in enumerate(rows):
            start = time.perf_counter()
            row.method.detect(uncached_tracer, [scene.image], row.chosen[:1])
            mean_seconds[index] += (time.perf_counter() - start) / len(scenes)
    return mean_seconds


def print_table(
    title: str,
    methods: Sequence[Method],
    scenes: Sequence[BenchmarkScene],
    tracer: CachedTracer,
    max_detections: int,
    timed_count: int,
) -> None:
    rows = [measure_method(method, scenes, tracer, max_detections) for method in methods]
    seconds = measure_seconds_per_image(rows, scenes[:timed_count], tracer)
    print(f"\n{title}: {len(scenes)} images, the first {timed_count} timed\n")
    print(f"| Method | {' | '.join(AREAS)} | Pixels | Time |\n|---|---|---|---|---|---|")
    for row, row_seconds in zip(rows, seconds, strict=True):
        ap_cells = " | ".join(_format_ap_with_gain(row.ap[area], rows[0].ap[area]) for area in AREAS)
        duration = f"{row_seconds:.2f} s ({row_seconds / seconds[0]:.1f}x)" if timed_count else "-"
        print(f"| {row.method.name} | {ap_cells} | {row.pixels / rows[0].pixels:.1f}x | {duration} |")
    sys.stdout.flush()
    for row in rows:
        if any(row.chosen):
            print(f"{row.method.name}: {row.chosen[0]} on even ids, {row.chosen[1]} on odd", file=sys.stderr)


def _format_ap_with_gain(ap: Tensor, baseline_ap: Tensor) -> str:
    """Return AP, then its gain over the frozen model with the 95% interval of the paired resamples."""
    if ap[0].isnan():
        return "-"
    if ap is baseline_ap:
        return f"{ap[0]:.1f}"
    gains = ap - baseline_ap
    low, high = gains[1:].nanquantile(gains.new_tensor([0.025, 0.975]))
    return f"{ap[0]:.1f} ({gains[0]:+.1f}; {low:+.1f} to {high:+.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("coco", type=Path, help="COCO photos with their annotation file.")
    parser.add_argument("--aerial", type=Path, help="A second dataset, on which nothing is tuned.")
    parser.add_argument("--cache", type=Path, default=Path("cqtr-passes"), help="The forward pass cache.")
    parser.add_argument("--timed", type=int, default=4, help="Photos to time; half as many of the others.")
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    tracer = CachedTracer(load_fast_detr(), arguments.cache)
    scenes = load_scenes(arguments.coco, tracer.detector.class_names)
    timed_count = arguments.timed
    print_table("COCO photos", IMAGE_METHODS, scenes, tracer, 100, timed_count)
    print_table(
        "3 x 3 mosaics",
        [FROZEN, DEFAULT, SahiMethod(640), SahiMethod(512)],
        build_mosaics(scenes),
        tracer,
        300,
        timed_count // 2,
    )
    if arguments.aerial:
        aerial = load_scenes(arguments.aerial, tracer.detector.class_names)
        print_table("Aerial", [FROZEN, DEFAULT], aerial, tracer, 100, timed_count // 2)


if __name__ == "__main__":
    main()
