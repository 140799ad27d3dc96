"""Check and time proposals, `predict` and `pipeline` on a GPU, in under a minute.

python -m scripts.benchmarks.gpu IMAGES [--nano CHECKPOINT] [--only nano] [--profile]

Each row makes two passes over the same JPEG files, with empty caches. The first includes the setup that kernels need
for each new input shape. The check is the fraction of the boxes from float32 on the CPU, one image at a time, that
the timed call also returns. A row that fails prints its traceback, and the other rows still run.
"""

import argparse
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers as tf
from torch import Tensor
from torchvision import ops

import cascade_hqp as hqp
from cascade_hqp.core.devices import resolve_device
from cascade_hqp.detector.loading import STARTER, resolve_model_name
from cascade_hqp.detector.pretrained import nano_base_checkpoint

# Returns the `xyxy` boxes of each file.
Call = Callable[[Sequence[Path]], list[Tensor]]

DETR = "facebook/detr-resnet-50"
CPU = torch.device("cpu")
MIN_IOU = 0.8
MIN_AGREEMENT = 0.75  # Half precision moves some boxes across the thresholds of scores and of NMS.
NANO_THRESHOLD = 0.05  # Low enough that a model of other classes also returns boxes to check.


@dataclass(frozen=True)
class Row:
    """`build(device)` returns the timed call, and on the CPU the reference. `is_checked` is false for a baseline."""

    name: str
    target: str
    image_count: int
    build: Callable[[torch.device], Call]
    uses_sam: bool = False
    is_checked: bool = True


def build_proposer_call(device: torch.device) -> Call:
    precision = "float32" if device == CPU else "fast"
    proposer = hqp.SamProposer.from_preset("fast", device=device, cache=False, precision=precision)

    def generate_boxes(files: Sequence[Path]) -> list[Tensor]:
        batches = batched(files, proposer.default_batch_size)
        return [proposals.boxes_xyxy for batch in batches for proposals in proposer(batch)]

    return generate_boxes


def build_predict_call(
    name: str, device: torch.device, *, use_sam: bool = False, threshold: float | None = None
) -> Call:
    dtype = torch.float32 if device == CPU else None
    detector = hqp.Detector.from_pretrained(name, device, use_sam=use_sam, dtype=dtype)
    return lambda files: [prediction.boxes_xyxy for prediction in detector.predict(files, threshold)]


def build_pipeline_call(name: str, device: torch.device) -> Call:
    options: dict[str, Any] = {"model": resolve_model_name(name)}
    if name == "random":
        model = tf.DetrForObjectDetection(tf.DetrConfig(num_labels=91)).eval()
        options = {"model": model, "image_processor": tf.DetrImageProcessor()}
    detect = tf.pipeline("object-detection", device=device, **options)

    def detect_boxes(file: Path) -> Tensor:
        return torch.tensor([list(result["box"].values()) for result in detect(str(file))]).reshape(-1, 4)

    return lambda files: [detect_boxes(file) for file in files]


def list_rows(nano: Path, baseline: str) -> list[Row]:
    build_starter = partial(build_predict_call, STARTER)
    build_nano = partial(build_predict_call, str(nano), threshold=NANO_THRESHOLD)
    build_baseline = partial(build_pipeline_call, baseline)
    return [
        Row("`fast` proposals in batches", "15 ms", 48, build_proposer_call, uses_sam=True),
        Row("`predict`, starter with SAM", "40/s", 64, partial(build_starter, use_sam=True), uses_sam=True),
        Row("`predict`, starter without SAM", "300/s", 192, build_starter),
        Row("`predict`, nano", "1,000/s", 192, build_nano),
        Row("`pipeline`, starter", "2x DETR", 16, partial(build_pipeline_call, STARTER), uses_sam=True),
        Row(f"`pipeline`, DETR-R50 ({baseline})", "", 16, build_baseline, is_checked=False),
    ]


@contextmanager
def use_empty_caches(row: Row, device: torch.device) -> Iterator[None]:
    """Hide the cached proposals and embeddings. On a GPU this also loads SAM, which the timings then exclude."""
    if row.uses_sam:
        hqp.SamProposer.from_preset("fast", device=device).sam.clear_embedding_cache()
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, CASCADE_HQP_CACHE=directory):
        yield


def measure_agreement(results: Sequence[Tensor], references: Sequence[Tensor]) -> str:
    """Return how many of the boxes of `references` have a match in `results`, and the verdict."""
    is_matched = torch.cat(
        [
            (ops.box_iou(expected.float(), actual.float()) >= MIN_IOU).any(1)
            for actual, expected in zip(results, references, strict=False)
        ]
    )
    verdict = "ok" if is_matched.float().mean() >= MIN_AGREEMENT else "FAILED"
    return f"{verdict if len(is_matched) else 'no boxes'}, {int(is_matched.sum())} of {len(is_matched)}"


def compute_references(row: Row, files: Sequence[Path]) -> list[Tensor]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(max((os.cpu_count() or 1) // 2, 1))
    try:
        call = row.build(CPU)
        with use_empty_caches(row, CPU):
            return [call([file])[0] for file in files]
    finally:
        torch.set_num_threads(thread_count)


def run_row(row: Row, files: Sequence[Path], device: torch.device, args: argparse.Namespace) -> None:
    call = row.build(device)
    milliseconds = []
    for _ in range(2):
        with use_empty_caches(row, device):
            start = time.perf_counter()
            results = call(files)  # The boxes are on the host, so the device has finished.
            milliseconds.append(1000 * (time.perf_counter() - start) / len(files))
    first, second = milliseconds
    timings = f"{len(files)} | {first:.2f} | {second:.2f} | {1000 / second:.1f} | {row.target}"
    print(f"| {row.name} | {timings} |", end=" ", flush=True)
    check = ""
    if row.is_checked and args.check_count:
        check = measure_agreement(results, compute_references(row, files[: args.check_count]))
    print(f"{check} |", flush=True)
    if args.profile:
        with use_empty_caches(row, device):
            print_profile(call, files[:32])


def print_profile(call: Call, files: Sequence[Path]) -> None:
    with torch.profiler.profile() as profiler:
        call(files)
    for key in ("self_cpu_time_total", "self_device_time_total"):
        print(profiler.key_averages().table(sort_by=key, row_limit=8, max_name_column_width=40), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path, help="a directory of JPEG files, ideally 192 or more")
    parser.add_argument(
        "--nano",
        type=Path,
        default=nano_base_checkpoint(),
        help="a trained nano checkpoint; the default finds no boxes",
    )
    parser.add_argument("--baseline", default=DETR, help="DETR-R50's weights, or `random` without a network")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="run the rows whose names contain one of these"
    )
    parser.add_argument("--limit", type=int, help="use at most N images in a row")
    parser.add_argument("--check-count", type=int, default=2, help="check the first N images of a row")
    parser.add_argument("--profile", action="store_true", help="also print each row's slowest operators")
    args = parser.parse_args()
    files = sorted(args.images.rglob("*.jpg"))[: args.limit]
    if not files:
        parser.error(f"{args.images} has no .jpg files.")
    tf.logging.disable_progress_bar()
    device = resolve_device()
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    rows = [row for row in list_rows(args.nano, args.baseline) if any(word in row.name for word in args.only)]
    print(f"{device_name}, PyTorch {torch.__version__}, {torch.get_num_threads()} CPU threads\n")
    print("| | Images | First pass, ms | Second pass, ms | Images/s | Target | Check |\n|---|" + "--:|" * 6)
    failure_count = 0
    for row in rows:
        try:
            run_row(row, files[: row.image_count], device, args)
        except Exception:
            failure_count += 1
            print(f"\n{row.name} failed:\n{traceback.format_exc(limit=-4)}", flush=True)
    raise SystemExit(min(failure_count, 1))


if __name__ == "__main__":
    main()
