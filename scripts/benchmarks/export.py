"""Our exported file beside RF-DETR Nano: seconds from an image file to its boxes, and our files' AP.

python -m scripts.benchmarks.export VOC2007 --work runs/export-benchmark --sizes 280 224 --limit 250

Exporting takes minutes, so the files stay in --work for the next run. The detectors are interleaved on each image,
and a time is the median. RF-DETR Nano is Transformers' class with Nano's settings and random weights, so it
shows speed only. Its int8 file goes through the same quantiser as ours. OpenVINO is timed if it is installed.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
import transformers as tf
from PIL import Image

import cascade_hqp as hqp
from cascade_hqp.core.devices import autocast, get_fastest_dtype
from cascade_hqp.data.splits import EVALUATION_SPLITS, select_split
from cascade_hqp.detector.hqp import HqpDetector
from cascade_hqp.detector.wrapper import DetectorWrapper
from cascade_hqp.export.graph import OPSET, fold_constants
from cascade_hqp.export.network import quantize_backbone
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.proposals.dataset import iterate_image_sources
from cascade_hqp.structures.boxes import scale_boxes
from cascade_hqp.structures.detections import Detections
from scripts.benchmarks.peers import YoloDetector, load_yolov5n

NANO_IMAGE_SIZE = 384
HAS_OPENVINO = importlib.util.find_spec("openvino") is not None
InferenceFunction = Callable[[np.ndarray], Any]


class RfDetrNano(torch.nn.Module):
    """`RFDETRNanoConfig` of Roboflow's package, from resized pixels to its best 300 boxes."""

    def __init__(self) -> None:
        super().__init__()
        backbone = tf.RfDetrDinov2Config(
            hidden_size=384,
            num_attention_heads=6,
            image_size=NANO_IMAGE_SIZE,
            patch_size=16,
            num_windows=2,
            out_indices=[3, 6, 9, 12],
        )
        config = tf.RfDetrConfig(
            backbone_config=backbone, decoder_layers=2, decoder_n_points=2, num_labels=91
        )
        self.model = tf.RfDetrForObjectDetection(config).eval()

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.model((pixels.permute(2, 0, 1)[None].float() - 115) / 58)
        scores, flat_indices = outputs.logits[0].sigmoid().flatten().topk(300)
        return outputs.pred_boxes[0, flat_indices // 91], scores, flat_indices % 91


def export_nano(nano: RfDetrNano, files: Mapping[str, Path]) -> None:
    example = torch.zeros(NANO_IMAGE_SIZE, NANO_IMAGE_SIZE, 3, dtype=torch.uint8)
    model = torch.onnx.export(nano, (example,), opset_version=OPSET, optimize=False, verbose=False).model
    float_model_bytes = ir.to_proto(model).SerializeToString()
    quantize_backbone(model)
    for precision, variant in (
        ("float32", ir.from_proto(onnx.load_from_string(float_model_bytes))),
        ("int8", model),
    ):
        fold_constants(variant)
        ir.save(variant, files[precision])


def load_in_onnx_runtime(file: Path) -> InferenceFunction:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Spinning threads would slow down the next detector.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {session.get_inputs()[0].name: pixels})


def load_in_openvino(file: Path) -> InferenceFunction:
    import openvino

    return openvino.compile_model(file, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})


class OpenVinoDetector(DetectorWrapper):
    """Our float32 file. Pillow resizes for it, because OpenVINO ignores the graph's antialiasing."""

    def __init__(self, pytorch_detector: HqpDetector, file: Path) -> None:
        super().__init__(pytorch_detector)
        self._processor = pytorch_detector.image_processor
        self._run = load_in_openvino(file)

    def detect(self, images: Sequence[LoadedImage], proposals: Any) -> list[Detections]:
        detections = []
        for loaded_image in images:
            width, height = self._processor.get_views(loaded_image)[-1].size
            boxes, scores, labels = map(
                torch.tensor, self._run(resize_image(loaded_image.image, width, height)).values()
            )
            boxes = scale_boxes(boxes, loaded_image.width / width, loaded_image.height / height)
            detections.append(Detections(boxes, scores, labels))
        return detections


def resize_image(image: Image.Image, width: int, height: int) -> np.ndarray:
    return np.array(image.resize((width, height), Image.Resampling.BILINEAR))


def load_baselines(work_directory: Path) -> dict[str, Callable[[Any], Any]]:
    nano = RfDetrNano().eval()
    files = {name: work_directory / f"nano-{name}.onnx" for name in ("float32", "int8")}
    if not files["int8"].exists():
        export_nano(nano, files)
    cpu = torch.device("cpu")

    @torch.no_grad()
    def run_in_pytorch(pixels: np.ndarray) -> Any:
        with autocast(cpu, get_fastest_dtype(cpu)):
            return nano(torch.from_numpy(pixels))

    inference_functions = {"PyTorch": run_in_pytorch} | {
        f"ONNX Runtime, {name}": load_in_onnx_runtime(path) for name, path in files.items()
    }
    if HAS_OPENVINO:
        inference_functions["OpenVINO"] = load_in_openvino(files["float32"])
    return {
        f"RF-DETR Nano, {name}": lambda image, run=run: run(
            resize_image(hqp.load_image(image), NANO_IMAGE_SIZE, NANO_IMAGE_SIZE)
        )
        for name, run in inference_functions.items()
    }


def load_hqp_detectors(
    checkpoint: str, sizes: Sequence[int], work_directory: Path
) -> dict[str, hqp.Detector]:
    pytorch_detector = hqp.Detector.from_pretrained(checkpoint, "cpu", use_sam=False)
    detectors = {"Ours, PyTorch": pytorch_detector}
    variants: dict[str, dict[str, Any]] = {"export": {}, "export --int8": {"int8": True}}
    variants |= {f"export --int8 --image-size {size}": {"int8": True, "image_size": size} for size in sizes}
    for command, options in variants.items():
        directory = work_directory / command.replace(" ", "")
        if not directory.exists():
            hqp.export_onnx(checkpoint, directory, threshold=0, **options)
        detectors[f"`{command}`"] = hqp.Detector.from_pretrained(directory)
    if HAS_OPENVINO and pytorch_detector.image_processor.zoom == 1:
        detectors["`export`, in OpenVINO"] = OpenVinoDetector(
            pytorch_detector, work_directory / "export" / "model.onnx"
        )
    return detectors


def measure_median_seconds(
    detectors: Mapping[str, Callable[[Any], Any]], images: Sequence[Any], clock: Callable[[], float]
) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in detectors}
    for image in [images[0], *images]:
        for name, detect in detectors.items():
            start = clock()
            detect(image)
            times[name].append(clock() - start)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="a dataset with the model's classes")
    parser.add_argument("--work", type=Path, required=True, help="where this model's exported files are kept")
    parser.add_argument("--model", default="starter")
    parser.add_argument("--sizes", type=int, nargs="*", default=[], help="also export to int8 at these sizes")
    parser.add_argument("--timed-photos", type=int, default=30)
    parser.add_argument("--limit", type=int, default=0, help="score ours on the first N photos")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    parser.add_argument("--yolov5", type=Path, help="also time YOLOv5n, from a v7.0 checkout with yolov5n.pt")
    args = parser.parse_args()
    test = select_split(hqp.load_detection_dataset(args.data), None, preferred_splits=EVALUATION_SPLITS)
    args.work.mkdir(parents=True, exist_ok=True)

    baselines = load_baselines(args.work)
    hqp_detectors = load_hqp_detectors(args.model, args.sizes, args.work)
    yolo_detectors = {}
    if args.yolov5:
        yolo_detectors["YOLOv5n at 640 px, PyTorch"] = YoloDetector(
            load_yolov5n(args.yolov5, 80).fuse(), [""] * 80, 640
        )
    images = list(iterate_image_sources(test.take(args.timed_photos)))
    clock = time.process_time if args.cpu_time else time.perf_counter
    seconds = measure_median_seconds(baselines | yolo_detectors | hqp_detectors, images, clock)
    best_baseline_seconds = min(seconds[name] for name in baselines)
    print(f"{torch.get_num_threads()} threads\n\n| | Seconds | Against Nano's best | AP |\n|---|--:|--:|--:|")
    for name, value in seconds.items():
        ap = ""
        if name in hqp_detectors and args.limit:
            ap = (
                f"{100 * hqp.evaluate_detector(hqp_detectors[name], test, limit=args.limit).scores['ap']:.1f}"
            )
        print(f"| {name} | {value:.3f} | {best_baseline_seconds / value:.2f}x | {ap} |", flush=True)


if __name__ == "__main__":
    main()
