"""Milliseconds from an image file to its boxes in ONNX Runtime, for files with YOLOv8's input and output.

python -m scripts.benchmarks.nano_speed IMAGES nano/model.onnx nano-int8/model.onnx yolo12n.onnx yolo26n.onnx

Write ours with `cascade-hqp export MODEL --layout yolo`. All files share the code that decodes, resizes and
suppresses, and are interleaved on each image. A time is the median, and a ratio is to the first file's.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

SCORE_THRESHOLD = 0.25
NMS_THRESHOLD = 0.6
# The same limit for every file, so that NMS does not penalize one whose scores are higher.
MAX_CANDIDATES = 100


def open_session(file: Path, thread_count: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Spinning threads would slow down the next session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def load_input(path: Path, size: int) -> tuple[np.ndarray, float]:
    """Return the `(1, 3, size, size)` input for an image file, and the factor by which it was resized."""
    image = cv2.imread(str(path))
    scale = size / max(image.shape[:2])
    resized = cv2.resize(image, None, fx=scale, fy=scale)
    padded = np.zeros((size, size, 3), np.uint8)
    padded[: resized.shape[0], : resized.shape[1]] = resized
    return cv2.dnn.blobFromImage(padded, 1 / 255, swapRB=True), scale


def decode_output(output: np.ndarray, scale: float) -> np.ndarray:
    """Return the `xywh` boxes that remain of a `(4 + classes, anchors)` output after NMS."""
    scores = output[4:].max(0)
    indices = np.flatnonzero(scores > SCORE_THRESHOLD)
    indices = indices[np.argsort(-scores[indices])[:MAX_CANDIDATES]]
    boxes_xywh = output[:4, indices].T / scale
    boxes_xywh[:, :2] -= boxes_xywh[:, 2:] / 2
    labels = output[4:, indices].argmax(0)
    kept = cv2.dnn.NMSBoxesBatched(boxes_xywh, scores[indices], labels, SCORE_THRESHOLD, NMS_THRESHOLD)
    return boxes_xywh[np.asarray(kept, int)]


def time_detection(session: onnxruntime.InferenceSession, path: Path) -> tuple[float, float]:
    """Return the seconds from the file to its boxes, and those of the network alone."""
    (input_node,) = session.get_inputs()
    start = time.perf_counter()
    images, scale = load_input(path, input_node.shape[-1])
    network_start = time.perf_counter()
    (outputs,) = session.run(None, {input_node.name: images})
    network_seconds = time.perf_counter() - network_start
    decode_output(outputs[0], scale)
    return time.perf_counter() - start, network_seconds


def print_table(files: Sequence[Path], images: Sequence[Path], thread_count: int) -> None:
    sessions = [open_session(file, thread_count) for file in files]
    for session in sessions:  # The first run allocates memory.
        time_detection(session, images[0])
    timings = [[time_detection(session, image) for session in sessions] for image in images]
    baseline_seconds = statistics.median(row[0][0] for row in timings)
    print(f"{len(images)} images, {thread_count} threads, ONNX Runtime {onnxruntime.__version__}\n")
    print("| File | Size | File to boxes, ms | Network, ms | Ratio |\n|---|--:|--:|--:|--:|")
    for file, session, (total, network) in zip(files, sessions, np.median(timings, axis=0), strict=True):
        size = session.get_inputs()[0].shape[-1]
        print(
            f"| {file} | {size} | {1000 * total:.1f} | {1000 * network:.1f} | {total / baseline_seconds:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path, help="a directory of JPEG files")
    parser.add_argument("files", type=Path, nargs="+", help="ONNX files with a fixed, square input size")
    parser.add_argument("--limit", type=int, default=50, help="time the first N images")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    images = sorted(args.images.rglob("*.jpg"))[: args.limit]
    if not images:
        parser.error(f"{args.images} has no .jpg files.")
    cv2.setNumThreads(args.threads)
    print_table(args.files, images, args.threads)


if __name__ == "__main__":
    main()
