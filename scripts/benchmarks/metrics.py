"""Time `score_detections` beside pycocotools, and check that they agree.

    python -m scripts.benchmarks.metrics

The boxes are random and seeded. Each implementation starts from its input in memory. Ours also computes
the VOC07 metrics. faster-coco-eval joins the table if it is installed.
"""

import contextlib
import importlib.util
import io
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.structures.boxes import xyxy_to_xywh
from cascade_hqp.structures.detections import Detections, GroundTruth


class BenchmarkCase(NamedTuple):
    images: int
    classes: int
    objects: int
    detections: int


CASES = [
    BenchmarkCase(100, 20, 3, 100),
    BenchmarkCase(5000, 80, 7, 100),
    BenchmarkCase(10, 1, 500, 500),
    BenchmarkCase(500, 1000, 7, 100),
]


def generate_random_boxes(case: BenchmarkCase) -> tuple[Detections, GroundTruth]:
    """Scatter objects, and detections around them, half of which have a random class."""
    corners = torch.randint(0, 600, (case.objects, 2))
    sizes = (8 * 2 ** (5 * torch.rand(case.objects, 2))).round()
    ground_truth = GroundTruth.from_arrays(
        torch.cat([corners, corners + sizes], 1), torch.randint(case.classes, (case.objects,))
    )
    object_indices = torch.randint(case.objects, (case.detections,))
    box_noise = (0.3 * (torch.rand(case.detections, 4) - 0.5) * sizes[object_indices].repeat(1, 2)).round()
    random_labels = torch.randint(case.classes, (case.detections,))
    labels = ground_truth.labels[object_indices].where(torch.rand(case.detections) < 0.5, random_labels)
    scores = torch.rand(case.detections).sort(descending=True).values
    return Detections(ground_truth.boxes_xyxy[object_indices] + box_noise, scores, labels), ground_truth


def to_coco_rows(records: Sequence[Detections | GroundTruth]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for image_id, record in enumerate(records):
        key, values = ("area", record.area) if isinstance(record, GroundTruth) else ("score", record.scores)
        columns = xyxy_to_xywh(record.boxes_xyxy).tolist(), record.labels.tolist(), values.tolist()
        for box, label, value in zip(*columns, strict=True):
            row = {"image_id": image_id, "category_id": label, "bbox": box, "iscrowd": 0, key: value}
            rows.append(row | {"id": len(rows) + 1})
    return rows


def compute_baseline_ap(
    coco: Any, coco_eval: Any, case: BenchmarkCase, objects: list[Any], results: list[Any]
) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = coco()
        ground_truth.dataset = {
            "images": [{"id": image_id} for image_id in range(case.images)],
            "categories": [{"id": label} for label in range(case.classes)],
            "annotations": objects,
        }
        ground_truth.createIndex()
        evaluator = coco_eval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluator.params.maxDets = [1, 10, case.detections]
        evaluator.evaluate()
        evaluator.accumulate()
    precision = np.asarray(evaluator.eval["precision"])[..., 0, -1]
    return float(precision[precision >= 0].mean())


def compute_hqp_ap(
    case: BenchmarkCase, detections: list[Detections], ground_truths: list[GroundTruth]
) -> float:
    names = [str(label) for label in range(case.classes)]
    return score_detections(detections, ground_truths, names, max_detections=case.detections)["ap"]


def time_call(score: Callable[[], float]) -> tuple[float, float]:
    """Return the best time of up to three runs, stopping after two seconds, and the result."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 2:
        start = time.perf_counter()
        result = score()
        times.append(time.perf_counter() - start)
    return min(times), result


def main() -> None:
    baselines = {"pycocotools": (COCO, COCOeval)}
    if importlib.util.find_spec("faster_coco_eval"):
        import faster_coco_eval

        baselines["faster-coco-eval"] = (faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster)
    header = [
        "Images",
        "Classes",
        "Objects an image",
        "Detections an image",
        "Ours",
        *baselines,
        "AP differs by",
    ]
    print(f"| {' | '.join(header)} |\n|{'--:|' * len(header)}")
    torch.manual_seed(0)
    for case in CASES:
        detections, ground_truths = map(
            list, zip(*(generate_random_boxes(case) for _ in range(case.images)), strict=True)
        )
        runs = [time_call(partial(compute_hqp_ap, case, detections, ground_truths))]
        for baseline in baselines.values():
            runs.append(
                time_call(
                    partial(
                        compute_baseline_ap,
                        *baseline,
                        case,
                        to_coco_rows(ground_truths),
                        to_coco_rows(detections),
                    )
                )
            )
        times, aps = zip(*runs, strict=True)
        cells = [*(f"{n:,}" for n in case), *(f"{t:.3f} s" for t in times), f"{max(aps) - min(aps):.0e}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
