import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import ops

from cascade_hqp import Detector, InputError
from cascade_hqp.detector.onnx import ExportMetadata
from cascade_hqp.detector.onnx.session import select_provider
from cascade_hqp.detector.onnx.yolo import YoloLayoutRunner
from cascade_hqp.structures.box_arrays import apply_classwise_nms
from tests.support.nano import create_tiny_nano
from tests.support.scenes import create_scene, read_json_lines, run_cli, save_scene
from tests.support.tiny import create_noise_image
from tests.support.videos import write_video

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

DEFAULT_LAYOUT_EXPORT = Path(__file__).parents[1] / "stored" / "export-3"
CPU, CUDA, CORE_ML = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "CoreML"))


def create_metadata(**changes):
    settings = {
        "class_names": ["red", "lime", "blue"],
        "category_ids": [1, 2, 3],
        "score_threshold": 0.5,
        "nms_threshold": 0.6,
        "overlapping_classes": None,
        "zoom": 1.0,
        "layout": "yolo",
        "image_size": 64,
    }
    return ExportMetadata(**settings | changes)


def save_grid_model(path="grid.onnx", batch_axis="batch"):
    """Save a yolo-layout file whose boxes are a 4 x 4 grid, and whose scores are each cell's mean RGB."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        grid (float[{batch_axis}, 3, 64, 64] images) => (float[{batch_axis}, 7, 16] output)
        <int64[3] shape = {{0, 3, 16}}, int64[6] pads = {{0, 4, 0, 0, 0, 0}}> {{
            means = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (images)
            scores = Reshape(means, shape)
            padded = Pad(scores, pads)
            output = Add(padded, boxes)
        }}""")
    cells = [[x, y, 16, 16, 0, 0, 0] for y in range(8, 64, 16) for x in range(8, 64, 16)]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(cells, np.float32).T, "boxes"))
    onnx.helper.set_model_props(model, create_metadata().to_entries())
    onnx.save(model, path)
    return path


def create_box_image(size, color, box):
    image = Image.new("RGB", size)
    image.paste(color, box)
    return image


@pytest.mark.parametrize("batch_axis", ["batch", 1, 2])
def test_yolo_layout_returns_tensors_in_original_pixels(batch_axis):
    detector = Detector.from_pretrained(save_grid_model(batch_axis=batch_axis))
    images = [
        create_box_image((640, 320), "red", (480, 160, 640, 320)),
        create_box_image((16, 32), "blue", (8, 16, 16, 24)),
        Image.new("RGB", (1, 1)),
    ]

    wide, tall, empty = detector.predict(images)

    assert (wide.names, wide.boxes_xyxy.tolist()) == (["red"], [[480, 160, 640, 320]])
    assert (tall.names, tall.boxes_xyxy.tolist()) == (["blue"], [[8, 16, 16, 24]])
    assert empty.boxes_xyxy.shape == (0, 4)
    assert [x.dtype for x in vars(wide.detections).values()] == [torch.float32, torch.float32, torch.int64]
    torch.testing.assert_close(vars(detector.confident(detector(images)[0])), vars(wide.detections))
    assert wide[wide.scores > 0.5].names == wide[0].names == ["red"]


@pytest.mark.parametrize("zoom", [1.0, 2.5])
@pytest.mark.parametrize("overlapping_classes", [None, []])
def test_yolo_runner_matches_pytorch_postprocessing(zoom, overlapping_classes):
    model, processor = create_tiny_nano(zoom=zoom)
    settings = {"zoom": zoom, "nesting_penalty": 0.3, "overlapping_classes": overlapping_classes}
    reference = Detector(model, processor.with_settings(**settings), dtype=torch.float32)

    @torch.no_grad()
    def run_model(_, feed):
        outputs = model(torch.from_numpy(feed["images"]))
        return [torch.cat([outputs.pred_boxes * 96, outputs.logits.sigmoid()], -1).mT.numpy()]

    session = SimpleNamespace(
        run=run_model,
        get_inputs=lambda: [SimpleNamespace(name="images", shape=[1, 3, 96, 96])],
        get_providers=lambda: [CPU],
    )
    runner = YoloLayoutRunner(session, create_metadata(size_divisor=32, **settings), top_k=300)
    image = reference.load_input(create_noise_image(12, 12).resize((240, 240)))
    (everything,) = reference([image])
    threshold = float(everything.scores[10:12].mean())
    expected = reference.confident(everything, threshold)

    for detections in (
        *runner.detect_objects([image], threshold),
        *reference.detect_with_min_score([image], threshold),
    ):
        actual = reference.confident(detections, threshold).to_tensors()
        torch.testing.assert_close(vars(actual), vars(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("box_count", [0, 1, 33, 400])
def test_numpy_nms_matches_torchvision(box_count):
    generator = np.random.default_rng(box_count)
    boxes = generator.uniform(0, 50, (box_count, 2, 2)).cumsum(1).reshape(-1, 4)
    columns = boxes, generator.random(box_count), generator.integers(3, size=box_count)

    expected = ops.batched_nms(*map(torch.from_numpy, columns), 0.3)

    assert apply_classwise_nms(*columns, 0.3).tolist() == expected.tolist()


def test_jpeg_is_decoded_at_reduced_size_but_drawn_at_full_size():
    create_box_image((640, 320), "red", (480, 160, 640, 320)).save("image.jpg")

    (prediction,) = Detector.from_pretrained(save_grid_model()).predict("image.jpg")
    run_cli("detect", "image.jpg", "--model", "grid.onnx", "--out", "out")

    assert prediction.loaded_image.image.size == (80, 40)
    assert prediction.boxes_xyxy.tolist() == [[480, 160, 640, 320]]
    assert prediction.plot().size == Image.open("out/image.jpg").size == (640, 320)


@pytest.mark.parametrize(
    ("device", "available_providers", "expected"),
    [
        (None, ["TensorrtExecutionProvider", CUDA, CPU], (CUDA, {})),
        (None, [CORE_ML, CPU], (CPU, {})),
        ("mps", [CORE_ML, CPU], (CORE_ML, {})),
        ("cpu", [CUDA, CPU], (CPU, {})),
        (torch.device("cuda:1"), [CUDA, CPU], (CUDA, {"device_id": 1})),
        (0, [CUDA, CPU], (CUDA, {"device_id": 0})),
    ],
)
def test_selects_provider_for_device(device, available_providers, expected):
    assert select_provider(device, available_providers) == expected


@pytest.mark.parametrize("device", ["cuda", "cuda:x", "gpu"])
def test_rejects_unavailable_device(device):
    with pytest.raises(InputError, match=f"'{device}' is not available"):
        select_provider(device, [CPU])


def test_detect_with_exported_file_does_not_import_torch():
    save_scene(Path("inputs/image.jpg"), "red")
    write_video("clip.mp4", [create_scene("red")] * 2)
    arguments_by_output = {
        "default": ["inputs", "clip.mp4", "--model", str(DEFAULT_LAYOUT_EXPORT)],
        "yolo": ["inputs", "clip.mp4", "--model", save_grid_model()],
        "csv": ["inputs", "--model", "grid.onnx", "--format", "csv", "--tile-size", "64"],
        "coco": ["inputs", "--model", "grid.onnx", "--format", "coco"],
    }
    commands = [
        ["detect", *arguments, "--threshold", "0.01", "--out", output]
        for output, arguments in arguments_by_output.items()
    ]
    script = f"""
import sys
from cascade_hqp.cli import app
for command in {commands!r}:
    assert not app(command, standalone_mode=False)
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""

    subprocess.run([sys.executable, "-c", script], check=True)

    for layout in ("yolo", "default"):
        records = read_json_lines(Path(f"{layout}/detections.jsonl"))
        assert [bool(record["detections"]) for record in records] == [True] * 3
        assert Path(f"{layout}/clip.mp4").is_file()
    assert json.loads(Path("coco/detections.json").read_text())
    assert "red" in Path("csv/detections.csv").read_text("utf-8")
