import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from PIL import Image

import cascade_hqp as hqp
from cascade_hqp.export import network
from cascade_hqp.export.report import describe_sam_cost
from cascade_hqp.export.verification import compute_agreement
from cascade_hqp.io.provenance import compute_image_digests, save_training_images
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor
from cascade_hqp.proposals.dataset import remove_proposals
from cascade_hqp.structures.detections import Detections
from tests.support.nano import create_tiny_fused_model
from tests.support.tiny import (
    BASE,
    create_noise_image,
    create_rectangle_dataset,
    create_tiny_model,
    save_tiny_checkpoint,
)

onnxruntime = pytest.importorskip("onnxruntime")

ROOT = Path(__file__).parents[2]
STORED_DIRECTORY = ROOT / "tests" / "stored"
NAMES = ["red", "blue", 'a "naïve", third']
DATA = remove_proposals(create_rectangle_dataset([1, 2, 3]))


def create_image(width, height):
    return create_noise_image(5, 4).resize((width, height), Image.Resampling.BICUBIC)


def load_reference(checkpoint, **options):
    return hqp.Detector.from_pretrained(checkpoint, use_sam=False, dtype=torch.float32, **options)


def assert_detections_close(actual, expected):
    torch.testing.assert_close(vars(actual), vars(expected), atol=1e-3, rtol=1e-3)


def find_float64_values(model):
    nodes = ir.from_proto(onnx.shape_inference.infer_shapes(model)).graph.all_nodes()
    return [
        x.name for node in nodes for x in (*node.inputs, *node.outputs) if x and x.dtype == ir.DataType.DOUBLE
    ]


def save_checkpoint(directory, **settings):
    model = create_tiny_model(NAMES, **BASE | {"decoder_layers": 1, "kernel_centres": 8})
    for buffer in model.model.kernel_head.buffers():
        buffer.normal_(0, 0.05)
    model.config.score_threshold, model.config.category_ids = 0.005, [3, 7, 90]
    size = {"height": 64, "width": 64}
    processor = CascadeHqpImageProcessor(size=size, keep_aspect_ratio=True, size_divisor=8, **settings)
    # At this weight, neither network's random scores dominate.
    create_tiny_fused_model(model, processor, score_weight=0.03, input_size=64).save_pretrained(directory)
    processor.save_pretrained(directory)
    save_training_images(directory, compute_image_digests([DATA[0]["image"]]))
    return directory


@pytest.fixture(scope="module", autouse=True)
def _reuse_sessions():
    """Creating a session takes seconds, so detectors with the same serialized model share one."""
    create_session, sessions = onnxruntime.InferenceSession, {}

    def get_session(model, *options):
        if not isinstance(model, bytes):
            return create_session(model, *options)
        if model not in sessions:
            sessions[model] = create_session(model, *options)
        return sessions[model]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "InferenceSession", get_session)
        yield


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"), overlapping_classes=[[0, 1]])


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    """The checkpoint's exported directory. Tracing is slow, so later exports of its network reuse this one's trace."""
    trace, traces = network.trace_network, []

    def trace_once(*args):
        if not traces:
            traces.append(ir.to_proto(trace(*args)).SerializeToString())
        return ir.from_proto(onnx.load_from_string(traces[0]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "trace_network", trace_once)
        directory = tmp_path_factory.mktemp("exported")
        assert hqp.export_onnx(checkpoint, directory) > 0.95
        yield directory


@pytest.mark.parametrize("size", [(1, 1), (9, 7), (64, 64), (131, 200), (3, 240), (900, 14)])
def test_export_matches_checkpoint_without_sam(checkpoint, exported, size):
    (actual,) = hqp.Detector.from_pretrained(exported / "model.onnx")(create_image(*size))
    (expected,) = load_reference(checkpoint)(create_image(*size))
    assert len(actual) == len(expected) > 3
    assert (
        compute_agreement(actual, expected) > 0.95
    )  # A pixel that rounds the other way can swap a proposal.


def test_padding_queries_score_zero():
    model = create_tiny_model(NAMES, **BASE | {"num_head_proposals": 100}).eval()
    pixels = torch.zeros(1, 16, 24, 3, dtype=torch.uint8)
    logits, _ = network._SingleViewNetwork(model, CascadeHqpImageProcessor())(pixels)
    assert logits.sigmoid().amax(1).count_nonzero() == 2 * 3 * model.config.proposal_levels


def test_large_image_boxes_are_in_original_pixels(checkpoint, exported):
    create_image(4200, 700).save("huge.jpg")
    (expected,) = load_reference(checkpoint)("huge.jpg")
    assert compute_agreement(hqp.Detector.from_pretrained(exported)("huge.jpg")[0], expected) > 0.95
    outputs = onnxruntime.InferenceSession(exported / "model.onnx").run(
        None, {"image": np.asarray(Image.open("huge.jpg"))}
    )
    assert compute_agreement(Detections(*map(torch.from_numpy, outputs)), expected[: len(outputs[0])]) > 0.95


def test_export_is_self_contained_and_contains_no_paths(checkpoint, exported):
    assert sorted(path.name for path in exported.iterdir()) == [
        "model.json",
        "model.onnx",
        "training_images.txt",
        "training_signatures.txt",
    ]
    model = onnx.load(exported / "model.onnx")
    onnx.checker.check_model(model)
    assert [x.name for x in (*model.graph.input, *model.graph.output)] == [
        "image",
        "boxes",
        "scores",
        "labels",
    ]
    assert [(x.domain, x.version) for x in model.opset_import] == [("", 20)]
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert json.loads((exported / "model.json").read_text()) == metadata
    assert not find_float64_values(model)
    assert (metadata["class_names"], metadata["score_threshold"]) == (NAMES, 0.005)
    for path in (checkpoint, exported, ROOT, "site-packages"):
        assert str(path).encode() not in model.SerializeToString()

    detector = hqp.Detector.from_pretrained(shutil.copy(exported / "model.onnx", "renamed.onnx"))
    assert (detector.class_names, detector.category_ids, detector.saved_threshold) == (
        NAMES,
        [3, 7, 90],
        0.005,
    )


def test_documented_snippet_matches_checkpoint(checkpoint, exported, capfd):
    page = (ROOT / "docs" / "deploying.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len([line for line in code.splitlines() if line]) == 5
    assert "cascade" not in code
    shutil.copytree(exported, "exported")
    exif = Image.Exif()
    exif[0x0112] = 6  # On its side, as phones save it.
    create_image(72, 56).save("photo.jpg", exif=exif)  # The network's own size, so no pixel is rounded.
    capfd.readouterr()

    names = {}
    exec(code, names)

    assert not capfd.readouterr().err
    actual = Detections(*(torch.from_numpy(names[name]) for name in ("boxes", "scores", "labels")))
    (expected,) = load_reference(checkpoint)("photo.jpg")
    assert compute_agreement(actual, expected[expected.scores >= 0.005]) > 0.98


def run_session(file, image):
    return onnxruntime.InferenceSession(file).run(None, {"image": np.asarray(image)})


def test_export_applies_saved_or_explicit_threshold(cli, checkpoint, exported):
    image = create_image(72, 56)
    scores = hqp.Detector.from_pretrained(exported)(image)[0].scores
    shutil.copytree(checkpoint, "strict")
    config = json.loads(Path("strict/config.json").read_text())
    Path("strict/config.json").write_text(json.dumps(config | {"score_threshold": float(scores[2:4].mean())}))

    hqp.export_onnx("strict", "default", images=[image])
    create_image(72, 56).save("photo.png")
    cli("export", "strict", "--threshold", 1, "--out", "explicit", "--check-on", "photo.png")

    assert run_session("default/model.onnx", image)[1].tolist() == pytest.approx(scores[:3].tolist())
    assert [x.shape for x in run_session("explicit/model.onnx", image)] == [(0, 4), (0,), (0,)]
    assert len(hqp.Detector.from_pretrained("explicit")(image)[0]) == len(scores)  # AP needs every detection.


@pytest.mark.parametrize("name", ["", "model.onnx"])
def test_detect_and_evaluate_accept_directory_or_file(cli, checkpoint, exported, name):
    create_image(80, 60).save("photo.png")
    cli("detect", "photo.png", "--model", exported / name, "--out", "actual")
    (line,) = map(json.loads, next(Path("actual").glob("*.jsonl")).read_text().splitlines())
    (expected,) = load_reference(checkpoint).predict("photo.png")
    assert [x["score"] for x in line["detections"]] == pytest.approx(expected.scores.tolist(), abs=1e-3)

    hqp.save_detection_dataset({"test": DATA}, "data", to="parquet")
    assert "2 images" in cli("evaluate", exported / name, "data").stdout  # The third was trained on.


def test_reports_held_out_cost_of_dropping_sam():
    Path("model").mkdir()
    assert "pass a labelled dataset" in describe_sam_cost("model")
    Path("model/training.json").write_text('{"scores": {"ap": 0.9}, "scores_without_sam": {"ap": 0.63}}')
    assert "63.0 AP (with SAM: 90.0; -27.0)" in describe_sam_cost("model")


def test_graph_includes_tiling(exported):
    tiled = save_checkpoint(Path("tiled"), zoom=2.5)
    hqp.export_onnx(tiled, "out")
    (actual,), (expected,) = (
        hqp.Detector.from_pretrained("out")(create_image(300, 200)),
        load_reference(tiled)(create_image(300, 200)),
    )
    assert len(actual) > 2 * 8 * len(NAMES)  # More than two views can give.
    assert compute_agreement(actual, expected) > 0.95


def test_int8_quantizes_only_backbone(cli, checkpoint, exported):
    create_image(80, 60).save("photo.png")
    result = cli("export", checkpoint, "--int8", "--image-size", 96, "--check-on", "photo.png")
    assert "On photo.png" in result.stdout
    assert "does not run SAM" in result.stdout
    weights = onnx.load("onnx/model.onnx").graph.initializer
    quantized = [x.name for x in weights if x.data_type == onnx.TensorProto.INT8 and len(x.dims) == 2]
    assert quantized
    assert all(".backbone." in name for name in quantized)
    reference = load_reference(checkpoint)
    reference.image_processor.size = {"height": 96, "width": 96}
    (actual,) = hqp.Detector.from_pretrained("onnx")(create_image(50, 70))
    assert compute_agreement(actual, reference(create_image(50, 70))[0]) > 0.9


def test_failed_verification_writes_nothing(checkpoint, exported, monkeypatch):
    def corrupt_weights(model):
        weight = next(x for name, x in model.graph.initializers.items() if "patch_embeddings" in name)
        weight.const_value = ir.tensor(-weight.const_value.numpy())
        return True

    monkeypatch.setattr(network, "quantize_backbone", corrupt_weights)
    with pytest.raises(hqp.InputError, match=r"agree with PyTorch's by only .* without --int8"):
        hqp.export_onnx(checkpoint, "out", int8=True)
    assert not Path("out").exists()


def test_int8_skips_first_block_and_scales_per_token():
    random = np.random.default_rng(0)
    weights = [random.normal(size=(8, 32)).astype(np.float32) for _ in range(2)]
    states = random.normal(size=(1, 3, 32)).astype(np.float32) * np.float32([[1000], [1], [0]])
    tape, explicit = ir.tape.Tape(), ir.val("states", ir.DataType.FLOAT, states.shape)
    constants = [
        tape.initializer(ir.tensor(x), f"model.backbone.layer.{i}.weight") for i, x in enumerate(weights)
    ]
    products = [tape.op("MatMul", [explicit, tape.op("Transpose", [x])]) for x in constants]
    graph = ir.Graph(
        [explicit], products, nodes=tape.nodes, initializers=constants, opset_imports={"": 20}, name="two"
    )

    network.quantize_backbone(model := ir.Model(graph, ir_version=10))

    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    first, second = session.run(None, {"states": states})
    np.testing.assert_allclose(first, states @ weights[0].T, rtol=1e-3)
    assert 1e-3 < np.abs(second - states @ weights[1].T)[0, 1:].max() < 0.3


def test_agreement_matches_hand_calculation():
    boxes, scores = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10]]), torch.tensor([0.003, 0.001])
    first = Detections(boxes, scores, torch.tensor([0, 1]))
    assert compute_agreement(first, first) == 1
    assert compute_agreement(first, first[:1]) == pytest.approx(0.75)
    assert compute_agreement(first, first[:0]) == 0
    assert compute_agreement(first, Detections(boxes, scores / 2, first.labels)) == pytest.approx(0.5)
    assert compute_agreement(first, Detections(boxes, scores, torch.tensor([1, 1]))) == pytest.approx(0.25)
    assert compute_agreement(first, first.with_boxes(boxes * torch.tensor([1, 1, 1, 0.8]))) == pytest.approx(
        0.8
    )


def test_rejects_invalid_arguments_before_tracing(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "trace_network", None)
    needs_sam = save_tiny_checkpoint(tmp_path / "tiny")
    pools_maxima = save_tiny_checkpoint(tmp_path / "paper", proposal_head=True, region_pooling="max")
    Path("broken.jpg").write_text("no photo")
    for arguments, options, message in [
        ((needs_sam, "out"), {}, "no proposal head.*--set proposal_head=true"),
        ((pools_maxima, "out"), {}, "region_pooling=align"),
        ((STORED_DIRECTORY / "export-2", "out"), {}, "exported already"),
        ((needs_sam, needs_sam), {}, "already exists"),
        ((needs_sam, "out"), {"images": ["broken.jpg"]}, "broken.jpg"),
        ((needs_sam, "out"), {"image_size": 0}, "at least 32"),
        ((STORED_DIRECTORY / "checkpoint-4", "out"), {"layout": "yolo"}, "needs a nano model.*--preset nano"),
    ]:
        with pytest.raises(hqp.InputError, match=message):
            hqp.export_onnx(*arguments, **options)
    assert not Path("out").exists()


def test_rejects_invalid_onnx_files():
    Path("cut.onnx").write_bytes((STORED_DIRECTORY / "export-2" / "model.onnx").read_bytes()[:5000])
    newer = onnx.load(STORED_DIRECTORY / "export-2" / "model.onnx")
    onnx.helper.set_model_props(newer, {"format_version": "99"})
    onnx.save(newer, "newer.onnx")
    for name, message in [
        ("missing.onnx", "does not exist"),
        ("cut.onnx", "cannot load cut.onnx"),
        ("newer.onnx", "newer cascade-hqp"),
        (STORED_DIRECTORY / "export-1" / "model.onnx", "give its"),
    ]:
        with pytest.raises(hqp.InputError, match=message):
            hqp.Detector.from_pretrained(name)
    with pytest.raises(hqp.InputError, match="only the classes that it was trained on"):
        hqp.Detector.from_pretrained(STORED_DIRECTORY / "export-2", classes="cat")


def test_loads_format_1():
    boxes = torch.tensor([[x, 5.0, x + 20, 40] for x in range(0, 60, 15)])
    arguments = create_image(80, 50), [hqp.Proposals(boxes, torch.ones(4))]
    reference = hqp.Detector.from_pretrained(STORED_DIRECTORY / "checkpoint-2", dtype=torch.float32)
    assert_detections_close(
        hqp.Detector.from_pretrained(STORED_DIRECTORY / "export-1")(*arguments)[0], reference(*arguments)[0]
    )


def test_loads_format_2_with_raised_detection_limit():
    expected = json.loads((STORED_DIRECTORY / "export-2.json").read_text())
    (actual,) = hqp.Detector.from_pretrained(STORED_DIRECTORY / "export-2")(create_image(80, 50))
    assert_detections_close(actual[:3], Detections(**{name: torch.tensor(x) for name, x in expected.items()}))
    assert len(actual) == 300
    assert (
        len(
            hqp.Detector.from_pretrained(STORED_DIRECTORY / "export-2", max_detections=350)(
                create_image(80, 50)
            )[0]
        )
        == 350
    )


def test_loads_format_3():
    expected = json.loads((STORED_DIRECTORY / "export-3.json").read_text())
    (prediction,) = hqp.Detector.from_pretrained(STORED_DIRECTORY / "export-3").predict(create_image(80, 50))
    assert_detections_close(
        prediction.detections, Detections(**{name: torch.tensor(x) for name, x in expected.items()})
    )
    assert len(run_session(STORED_DIRECTORY / "export-3" / "model.onnx", create_image(80, 50))[0]) == 3
