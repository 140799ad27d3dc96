import json
from pathlib import Path

import pytest
import torch
import transformers
from torchvision.ops import box_convert

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.base import Detector
from cascade_hqp.structures.detections import Proposals
from tests.support.scenes import SQUARES, create_scene, read_json_lines, run_cli, save_scene, write_coco
from tests.support.tiny import BASE, save_tiny_checkpoint
from tests.support.tiny_detrs import create_tiny_detector

NAMES = list(SQUARES)


def create_transformers_detector(family):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic"
    )
    config = getattr(transformers, f"{family}Config")(
        backbone_config=backbone,
        d_model=32,
        **{f"{part}_layers": 2 for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 16 for part in ("encoder", "decoder")},
        num_queries=50,
        init_std=0.2,
        id2label=dict(enumerate(NAMES)),
    )
    size = {"shortest_edge": 48, "longest_edge": 96}
    model = getattr(transformers, f"{family}ForObjectDetection")(config)
    return Detector(model, getattr(transformers, f"{family}ImageProcessor")(size=size))


def assert_detections_close(first, second, atol=1e-3):
    for actual, expected in zip(first, second, strict=True):
        torch.testing.assert_close(vars(actual), vars(expected), atol=atol, rtol=0)


def test_transformers_detector_is_batch_invariant():
    detector = create_transformers_detector("Detr")
    images = [create_scene("red"), create_scene("blue", size=(100, 200)), create_scene("lime")]

    assert_detections_close(detector(images), [detector(image)[0] for image in images])
    assert detector([]) == []


@pytest.mark.parametrize(
    ("family", "to_scores", "count"),
    [("Detr", lambda logits: logits.softmax(-1)[:, :-1], 50), ("ConditionalDetr", torch.sigmoid, 100)],
)
def test_transformers_detector_uses_model_scoring_and_original_pixels(family, to_scores, count):
    detector, image = create_transformers_detector(family), create_scene("red", "blue")

    (detections,) = detector([image])

    with torch.no_grad():
        outputs = detector.model(**detector.image_processor(images=image, return_tensors="pt"))
    scores = to_scores(outputs.logits[0])
    query, label = divmod(int(scores.argmax()), len(NAMES))
    box = box_convert(outputs.pred_boxes[0, query], "cxcywh", "xyxy").clamp(0, 1) * torch.tensor(
        [128, 96] * 2
    )
    assert (len(detections), detections.labels[0], detections.scores[0]) == (
        count,
        label,
        pytest.approx(float(scores.max())),
    )
    torch.testing.assert_close(detections.boxes_xyxy[0], box)


def test_max_detections_raises_top_k():
    detector = create_transformers_detector("ConditionalDetr")
    detector.max_detections = 300

    assert len(detector(create_scene("red"))[0]) == 50 * len(NAMES)


def test_max_detections_raises_top_k_without_default():
    model, processor = create_tiny_detector("rf-detr")
    expected_count = model.config.num_queries + 1

    assert (
        len(Detector(model, processor, max_detections=expected_count)(create_scene("red"))[0])
        == expected_count
    )


def test_transformers_detector_rejects_proposals():
    with pytest.raises(InputError, match="takes no proposals"):
        create_transformers_detector("Detr")([create_scene()], [Proposals(torch.zeros(0, 4), torch.zeros(0))])


def test_rejects_missing_or_headless_checkpoint():
    detector = create_transformers_detector("Detr")
    detector.model.model.save_pretrained("headless")
    detector.image_processor.save_pretrained("headless")

    with pytest.raises(InputError, match="boxes would be random"):
        Detector.from_pretrained("headless")
    with pytest.raises(InputError, match="Cannot load the model"):
        Detector.from_pretrained("nowhere")


def test_constructor_rejects_model_name():
    with pytest.raises(InputError, match=r"Detector\.from_pretrained"):
        Detector("starter")


def test_starter_is_default_model(monkeypatch):
    detector = create_transformers_detector("Detr")
    detector.model.save_pretrained("assembled")
    detector.image_processor.save_pretrained("assembled")
    monkeypatch.setattr("cascade_hqp.detector.pretrained.starter_checkpoint", lambda: Path("assembled"))

    assert Detector.from_pretrained("starter").name == Detector.from_pretrained().name == "assembled"
    with pytest.raises(InputError, match="only the classes that it was trained on"):
        Detector.from_pretrained("starter", classes="cat")


def test_detect_and_evaluate_reuse_cqtr_calibration():
    detector = create_transformers_detector("Detr")
    detector.model.save_pretrained("detr")
    detector.image_processor.save_pretrained("detr")
    labels = write_coco(Path("data"))
    image_path = save_scene(Path("photo.png"), "red")

    run_cli(
        "evaluate", "detr", labels, "--cqtr", "--calibration", "calibration.json", "--json", "scores.json"
    )
    saved_mtime = Path("calibration.json").stat().st_mtime_ns
    run_cli("detect", image_path, "--model", "detr", "--threshold", 0, "--out", "plain")
    run_cli(
        "detect",
        image_path,
        "--model",
        "detr",
        "--threshold",
        0,
        "--out",
        "cqtr",
        "--calibration",
        "calibration.json",
    )
    run_cli("detect", image_path, "--model", "detr", "--calibration", "own.json")

    assert json.loads(Path("scores.json").read_text())["images"] == 3
    assert Path("calibration.json").stat().st_mtime_ns == saved_mtime
    assert Path("own.json").exists()
    assert read_json_lines(Path("plain/detections.jsonl")) != read_json_lines(Path("cqtr/detections.jsonl"))


@pytest.mark.parametrize(
    ("is_saved", "use_sam", "expected"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_use_sam_overrides_the_checkpoint(tmp_path, is_saved, use_sam, expected):
    checkpoint = save_tiny_checkpoint(tmp_path / "model", **BASE)
    settings_file = checkpoint / "preprocessor_config.json"
    settings_file.write_text(json.dumps(json.loads(settings_file.read_text()) | {"use_sam": is_saved}))

    detector = Detector.from_pretrained(checkpoint, use_sam=use_sam)

    assert (detector.proposal_settings is not None) == expected
