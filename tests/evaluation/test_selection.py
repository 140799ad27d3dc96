"""Only true labels on unseen images are scored by default."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.problems import iterate_image_cells
from cascade_hqp.data.schema import get_ground_truths
from cascade_hqp.data.splits import combine
from cascade_hqp.evaluation import evaluate_detector, evaluate_results
from cascade_hqp.io.provenance import (
    TrainingRecord,
    compute_image_digests,
    identify_images,
    save_training_images,
)
from cascade_hqp.proposals.settings import ProposalSettings
from cascade_hqp.structures.boxes import to_box_tensor
from cascade_hqp.structures.detections import Proposals
from tests.support.scenes import ColorDetector, run_cli, write_coco


def load_labels(directory, score=None):
    path = write_coco(Path(directory))
    if score:
        path.write_text(path.read_text().replace('"bbox"', f'"score": {score}, "bbox"'))
    return load_detection_dataset(path)["train"]


def test_default_split_has_ground_truth_labels():
    labelled, model_labelled = load_labels("true"), load_labels("model", score=0.5)
    splits = {"train": labelled, "validation": labelled, "test": labelled.select([2])}

    assert evaluate_detector(ColorDetector(), splits).scores["split"] == "validation"
    evaluation = evaluate_detector(ColorDetector(), splits | {"validation": model_labelled})
    assert evaluation.scores["split"] == "train"
    assert "This is the train split" in evaluation.notes[0]


def test_model_labels_are_scored_only_on_request(color_detector):
    mixed = combine([load_labels("true").select([0]), load_labels("model", score=0.5)])

    evaluation = evaluate_detector(ColorDetector(), mixed)

    assert (evaluation.scores["images"], evaluation.notes[0]) == (1, "Left out 3 model-labelled images.")
    with pytest.raises(InputError, match=r"(?s)are model-labelled.*--include-model-labels"):
        run_cli("evaluate", "colours", "model")
    assert (
        "agreement, not accuracy" in run_cli("evaluate", "colours", "model", "--include-model-labels").output
    )


def test_score_of_one_marks_ground_truth_label():
    assert evaluate_detector(ColorDetector(), load_labels("data", score=1)).scores["images"] == 3


def test_detect_results_exclude_training_images(color_detector):
    dataset = load_labels("data")
    Path("colours").mkdir()
    save_training_images(Path("colours"), compute_image_digests([Path("data/photo70.png")]))
    run_cli("detect", "data", "--model", "colours", "--threshold", 0, "--out", "out")

    scores = evaluate_results("out", dataset).scores

    assert (scores["images"], scores["training_images"]) == (2, {"left_out": 1, "scored": 0})
    assert scores["ap"] == pytest.approx(1)


def test_miss_cause_is_not_no_proposal_if_model_has_box():
    class DetectorWithEmptyProposals(ColorDetector):
        proposal_settings = ProposalSettings()

        def generate_proposals(self, images):
            return [Proposals(to_box_tensor([]), torch.zeros(0)) for _ in images]

        def detect(self, images, proposals):
            """Find red, omit lime, and give the low-scoring blue box the label of lime."""
            kept = [detections[detections.labels != 1] for detections in super().detect(images, proposals)]
            return [replace(detections, labels=detections.labels.clamp(max=1)) for detections in kept]

    scores = evaluate_detector(DetectorWithEmptyProposals(), load_labels("data"), threshold=0.95).scores

    assert scores["at_threshold"]["miss_causes"] == {
        "wrong_class": 0,
        "low_score": 2,
        "no_proposal": 1,
        "no_box": 1,
    }


def test_excludes_lossy_copy_of_training_image():
    dataset = load_labels("data")
    for seed, path in enumerate(sorted(Path("data").glob("*.png"))):
        texture = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
        Image.fromarray(texture).resize((128, 96), Image.Resampling.BICUBIC).save(path)
    trained_on = dataset.select([0])
    Path("colours").mkdir()
    identities = identify_images(iterate_image_cells(trained_on), get_ground_truths(trained_on))
    TrainingRecord().with_images(identities).save(Path("colours"))
    Image.open("data/photo70.png").copy().save("data/photo70.png", "JPEG", quality=80)

    assert evaluate_detector(ColorDetector(), dataset).rows == [1, 2]
