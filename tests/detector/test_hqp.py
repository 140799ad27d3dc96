import json
from pathlib import Path

import pytest
import torch
from datasets import Features
from transformers import pipeline

from cascade_hqp.detector.base import Detector
from cascade_hqp.evaluation import evaluate_detector, predict_dataset
from cascade_hqp.proposals.column import PROPOSALS_FEATURE
from cascade_hqp.proposals.proposer import SamProposer
from cascade_hqp.structures.boxes import to_box_tensor
from cascade_hqp.structures.detections import Proposals
from tests.support.scenes import read_json_lines, run_cli, write_coco
from tests.support.tiny import create_noise_image, create_rectangle_dataset, save_tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "tiny"
    return save_tiny_checkpoint(directory, score_threshold=0.0, category_ids=[3, 90])


@pytest.fixture
def detector(checkpoint):
    return Detector.from_pretrained(checkpoint, "cpu", dtype=torch.float32)


def test_batch_matches_pipeline(checkpoint):
    detector = Detector.from_pretrained(checkpoint, "cpu")
    images = [create_noise_image(100, 200), create_noise_image(200, 100, seed=1), create_noise_image(1, 1)]
    pipe = pipeline("object-detection", str(checkpoint), device="cpu")

    for image, detections in zip(images, detector(images), strict=True):
        expected = pipe(image, threshold=0)
        assert detections.scores.tolist() == pytest.approx([row["score"] for row in expected], abs=1e-5)
        boxes = to_box_tensor([list(row["box"].values()) for row in expected])
        torch.testing.assert_close(detections.boxes_xyxy, boxes, atol=1.001, rtol=0)


def test_bfloat16_box_error_is_below_one_pixel(detector):
    arguments = (
        [create_noise_image(1333, 64)],
        [Proposals(to_box_tensor([[1201, 10, 1243, 50]]), torch.ones(1))],
    )

    (exact,) = detector(*arguments)
    (fast,) = Detector(detector.model, detector.image_processor, dtype=torch.bfloat16)(*arguments)

    assert not torch.equal(fast.scores, exact.scores)
    torch.testing.assert_close(fast.boxes_xyxy, exact.boxes_xyxy, atol=1, rtol=0)


def test_stored_proposals_replace_sam_and_explain_misses(detector, monkeypatch):
    monkeypatch.setattr(SamProposer, "__call__", lambda *_: pytest.fail("SAM ran"))
    # Each image has a proposal for each of its objects. Drop the first one's.
    dataset = create_rectangle_dataset([2, 0, 3])
    dataset = dataset.map(
        lambda row: {
            "proposals": {k: row["proposals"][k][1:] for k in ("bbox", "score")} | {"made_by": "custom"}
        },
        features=Features(dataset.features | {"proposals": PROPOSALS_FEATURE}),
    )

    evaluation = evaluate_detector(detector, dataset, threshold=1, batch_size=2)

    assert evaluation.scores["at_threshold"]["miss_causes"]["no_proposal"] == 2
    assert [len(detections) for detections in predict_dataset(detector, dataset)] == [3 * 2] * 3


@pytest.mark.parametrize("extra", [[], ["--cqtr"]], ids=["plain", "cqtr"])
def test_detect_and_evaluate_use_checkpoint_threshold_and_ids(checkpoint, extra):
    labels = write_coco(Path("data"))

    run_cli("detect", "data", "--model", checkpoint, "--out", "out", *extra)
    output = run_cli("evaluate", checkpoint, labels, "--json", "scores.json", *extra).output

    detections = [box for row in read_json_lines(Path("out/detections.jsonl")) for box in row["detections"]]
    assert {(box["label"], box["category_id"]) for box in detections} == {("red", 3), ("blue", 90)}
    scores = json.loads(Path("scores.json").read_text())
    assert scores["unmatched_classes"]["dataset"] == ["lime"]
    assert scores["at_threshold"]["threshold"] == 0
    assert "SAM proposed no box" in output
