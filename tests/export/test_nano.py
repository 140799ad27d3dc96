"""The nano model's exports, in each layout, precision and runtime."""

import json
import re
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from torchvision.ops import box_convert

import cascade_hqp as hqp
from cascade_hqp.export.verification import compute_agreement
from cascade_hqp.proposals.dataset import remove_proposals
from cascade_hqp.structures.detections import Detections
from tests.support.browser import launch_browser
from tests.support.nano import create_tiny_nano, save_tiny_nano
from tests.support.tiny import create_noise_image, create_rectangle_dataset

onnxruntime = pytest.importorskip("onnxruntime")

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "browser"
NPU_OPERATORS = {"Conv", "Relu", "Add", "Sub", "Mul", "Sigmoid", "Exp", "Clip", "Resize", "Reshape", "Concat"}
NPU_OPERATORS |= {"Slice", "GlobalAveragePool", "Cast", "QuantizeLinear", "DequantizeLinear"}


def create_image(width, height):
    return create_noise_image(5, 4).resize((width, height), Image.Resampling.BICUBIC)


IMAGE = create_image(96, 96)
BATCH = np.stack([IMAGE, IMAGE.rotate(90), IMAGE.rotate(180)]).transpose(0, 3, 1, 2).astype("f4", "C") / 255


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nano")
    model, processor = create_tiny_nano()
    model.config.score_threshold = 0.2
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def exports(checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    images = [IMAGE.rotate(angle) for angle in (0, 90, 180)]
    for name, options in {"float32": {}, "float16": {"float16": True}, "int8": {"int8": True}}.items():
        hqp.export_onnx(checkpoint, directory / name, layout="yolo", images=images, **options)
    return directory


def run_session(directory):
    return onnxruntime.InferenceSession(directory / "model.onnx").run(None, {"images": BATCH})[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 5e-3), ("int8", 0.05)])
def test_yolo_layout_matches_network_with_shifted_scores(exports, precision, tolerance):
    with torch.no_grad():
        expected = create_tiny_nano()[0].model(torch.from_numpy(BATCH))
    output = torch.from_numpy(run_session(exports / precision)).mT

    assert output.shape == (3, 12 * 12 + 6 * 6 + 3 * 3, 4 + 2)
    odds = 4 * expected.logits.exp()  # The threshold 0.2 has odds of 1:4, and becomes 0.5.
    assert (output[..., 4:] - odds / (1 + odds)).abs().mean() < tolerance
    assert (
        box_convert(output[..., :4], "cxcywh", "xyxy") - expected.boxes_xyxy
    ).abs().mean() < 20 * tolerance
    model = onnx.load(exports / precision / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.op_type for node in model.graph.node} <= NPU_OPERATORS
    assert (exports / precision / "labels.txt").read_text() == "red\nblue\n"
    metadata = json.loads((exports / precision / "model.json").read_text())
    assert (metadata["score_threshold"], metadata["image_size"]) == (0.5, 96)
    assert metadata["logit_offset"] == pytest.approx(np.log(4))


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
@pytest.mark.parametrize("runtime", ["opencv", "openvino"])
def test_yolo_layout_runs_in_other_runtimes(exports, runtime, precision):
    file = str(exports / precision / "model.onnx")
    if runtime == "opencv":
        network = cv2.dnn.readNetFromONNX(file)
        network.setInput(BATCH)
        output = network.forward()
    else:
        openvino = pytest.importorskip("openvino")
        output = openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(BATCH)[0]
    errors = np.abs(output - run_session(exports / precision))
    assert errors[:, :4].mean() < (1e-3 if precision == "float32" else 0.5)
    assert errors[:, 4:].mean() < (1e-5 if precision == "float32" else 0.03)


@pytest.mark.parametrize("zoom", [1.0, 2.0])
def test_default_layout_matches_checkpoint(zoom):
    save_tiny_nano("nano", zoom=zoom)
    hqp.export_onnx("nano", "out", images=[IMAGE])
    image = create_image(200, 130)
    (expected,) = hqp.Detector.from_pretrained("nano", dtype=torch.float32)(image)
    assert compute_agreement(hqp.Detector.from_pretrained("out")(image)[0], expected) > 0.9


def test_raspberry_pi_recipe_matches_detector(exports, capsys):
    page = (EXAMPLE_DIRECTORY.parents[1] / "docs" / "deploying.md").read_text(encoding="utf-8")
    shutil.copytree(exports / "int8", "nano-onnx")
    IMAGE.save("photo.jpg", "PNG")  # Lossless, so that both decoders give the same pixels.
    exec(re.search(r"### A Raspberry Pi.*?```python\n(.*?)```", page, re.DOTALL)[1], {})
    name, score, *_ = capsys.readouterr().out.split()
    (expected,) = hqp.Detector.from_pretrained("nano-onnx").predict(IMAGE)
    assert (name, float(score)) == (expected.names[0], pytest.approx(float(expected.scores[0]), abs=0.02))


def test_reports_scores_of_file_and_checkpoint(cli, checkpoint):
    dataset = remove_proposals(create_rectangle_dataset([1, 2, 3]))
    hqp.save_detection_dataset({"test": dataset}, "data", to="parquet")
    result = cli("export", checkpoint, "--layout", "yolo", "--check-on", "data")
    file_ap, checkpoint_ap = (
        100 * hqp.evaluate_detector(hqp.Detector.from_pretrained(name), dataset).scores["ap"]
        for name in ("onnx", checkpoint)
    )
    expected = f"3 labelled images, the file scores {file_ap:.1f} AP (the checkpoint: {checkpoint_ap:.1f};"
    assert expected in " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"int8": True}, "calibrates.*--check-on"),
        ({"int8": True, "float16": True}, "exclude each other"),
        ({"image_size": 300}, "multiple of 32.*--image-size 288"),
    ],
)
def test_rejects_invalid_options(checkpoint, options, message):
    with pytest.raises(hqp.InputError, match=message):
        hqp.export_onnx(checkpoint, "out", layout="yolo", **options)
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["export-4", "export-4-yolo"])
def test_loads_format_4(name):
    expected = json.loads((STORED_DIRECTORY / f"{name}.json").read_text())
    (actual,) = hqp.Detector.from_pretrained(STORED_DIRECTORY / name)(create_image(96, 64))
    expected = Detections(**{key: torch.tensor(values) for key, values in expected.items()})
    torch.testing.assert_close(vars(actual[:3]), vars(expected), atol=1e-3, rtol=1e-3)


@pytest.fixture
def site_url():
    """Serves the working directory."""
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_browser_example_matches_detector(checkpoint, exports, site_url):
    if not (EXAMPLE_DIRECTORY / "node_modules").exists():
        pytest.skip("Needs `make browser-packages`.")
    hqp.export_onnx(checkpoint, "default", images=[IMAGE])
    IMAGE.save("image.png")
    shutil.copytree(exports / "float32", "model")
    for name in ("index.html", "page.js", "detector.js", "node_modules"):
        Path(name).symlink_to(EXAMPLE_DIRECTORY / name)

    with launch_browser() as browser:
        page = browser.new_page()
        page.goto(site_url)
        expect(page.get_by_role("status")).to_contain_text("Ready", timeout=120_000)
        page.get_by_label("Image").set_input_files("image.png")
        expect(page.get_by_role("status")).to_contain_text("Objects", timeout=120_000)
        name, score, box = page.get_by_role("listitem").first.inner_text().split(" ", 2)
        default_scores = page.evaluate(
            """async (pixels) => {
              const ort = await import("./node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs");
              const session = await ort.InferenceSession.create("default/model.onnx");
              const image = new ort.Tensor("uint8", Uint8Array.from(pixels), [96, 96, 3]);
              return [...(await session.run({ image })).scores.data];
            }""",
            list(IMAGE.tobytes()),
        )

    (expected,) = hqp.Detector.from_pretrained(exports / "float32").predict(IMAGE)
    assert name == expected.names[0]
    assert float(score) == pytest.approx(float(expected.scores[0]), abs=2e-3)
    assert np.clip(json.loads(box), 0, 96) == pytest.approx(expected.boxes_xyxy[0].numpy(), abs=1)
    (expected,) = hqp.Detector.from_pretrained(checkpoint, dtype=torch.float32)(IMAGE)
    assert default_scores[:3] == pytest.approx(expected.scores[:3].tolist(), abs=1e-3)
