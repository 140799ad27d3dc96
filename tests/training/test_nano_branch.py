"""The nano network that `train` fuses with the kernel head."""

import json
from pathlib import Path

import pytest
import torch

import cascade_hqp as hqp
from cascade_hqp.io.provenance import compute_image_digests, load_training_images
from cascade_hqp.model.fusion import ScoredBoxes
from cascade_hqp.structures.boxes import cxcywh_to_xyxy
from cascade_hqp.structures.detections import GroundTruth
from cascade_hqp.structures.tiling import Tile
from cascade_hqp.training import presets
from cascade_hqp.training.fusion_weights import FusionSample, FusionScorer
from cascade_hqp.training.nano import input_size
from cascade_hqp.training.stages import distillation, fine_tuning, fusion
from tests.support.tiny import create_rectangle_dataset

TRAIN = create_rectangle_dataset([1, 2, 2, 3] * 2)
UNLABELLED = create_rectangle_dataset([2, 1], seed=1)
TEST = create_rectangle_dataset([2, 1] * 2, seed=2)


@pytest.fixture(autouse=True)
def _shorten_training(monkeypatch, use_tiny_bases, skip_training_curves):
    monkeypatch.setattr(input_size, "INPUT_SIZES", (64,))
    stages = [stage for stage in presets.PRESET_STAGES["base"] if stage is not fine_tuning.fine_tune_network]
    monkeypatch.setitem(presets.PRESET_STAGES, "base", stages)


@pytest.fixture
def trained_digests(monkeypatch):
    """Replace the nano network's gradient steps by a record of each run's images."""
    digests = {}

    def record_examples(state, run_name, model, examples, schedule):
        sources = [image.get_source() for image in examples.images.annotated_images]
        digests[run_name] = set(compute_image_digests(sources))
        return [{"epoch": 1}]

    monkeypatch.setattr(distillation, "run_trainer", record_examples)
    return digests


def test_fuses_a_branch_whose_weights_come_from_unseen_images(cli, trained_digests, monkeypatch):
    monkeypatch.setattr(fusion, "_MIN_RELATIVE_AP", -1)
    scored_ground_truths = []

    def record_samples(samples, *arguments):
        scored_ground_truths.extend(sample.ground_truth.boxes_xyxy.round().tolist() for sample in samples)
        return FusionScorer(samples, *arguments)

    monkeypatch.setattr(fusion, "FusionScorer", record_samples)
    hqp.save_detection_dataset({"train": TRAIN}, "data", to="parquet")
    Path("unlabelled").mkdir()
    for index, row in enumerate(UNLABELLED):
        row["image"].save(f"unlabelled/{index}.png")

    output = cli("train", "data", "--unlabelled", "unlabelled", "--no-flip", "--out", "out").output

    assert "On the 2 of them that the nano network was not trained on" in output
    assert [len(trained_digests[name]) for name in ("trial", "all")] == [6 + 2, 8 + 2]
    excluded_boxes = [
        [[x, y, x + width, y + height] for x, y, width, height in row["objects"]["bbox"]]
        for row, digest in zip(TRAIN, compute_image_digests(TRAIN["image"]), strict=True)
        if digest not in trained_digests["trial"]
    ]
    assert sorted(scored_ground_truths) == sorted(excluded_boxes)
    assert load_training_images("out") == trained_digests["all"]
    summary = json.loads(Path("out/training.json").read_text())["fusion"]
    detector = hqp.Detector.from_pretrained("out")
    assert detector.model.model.nano.score_weights.tolist() == pytest.approx([summary["score_weight"]] * 2)
    assert (detector.proposal_settings is not None) == summary["uses_sam"]

    again = hqp.train_detector(TEST, "again", hqp.TrainingSettings(init="out", flip=False))
    assert again.fusion is not None


def test_leaves_out_a_nano_network_that_has_learned_nothing(trained_digests):
    result = hqp.train_detector(TRAIN, "out", hqp.TrainingSettings(flip=False))

    assert list(trained_digests) == ["trial"]
    assert result.fusion is None
    assert hqp.Detector.from_pretrained("out").model.config.nano is None


@pytest.mark.parametrize("changes", [{"quick": True}, {"nano": False}])
def test_rejects_unlabelled_images_that_nothing_would_use(changes):
    UNLABELLED[0]["image"].save("unlabelled.png")

    with pytest.raises(hqp.InputError, match="--unlabelled and --teacher train the nano network"):
        hqp.train_detector(TRAIN, "out", hqp.TrainingSettings(unlabelled=["unlabelled.png"], **changes))


@pytest.mark.parametrize("is_nano_better", [True, False])
def test_the_weights_favor_the_better_network(is_nano_better):
    torch.manual_seed(0)
    grid = torch.cartesian_prod(torch.arange(8), torch.arange(8)) / 8 + 1 / 16
    boxes = torch.cat([grid, torch.full_like(grid, 0.08)], dim=1)[None]
    is_object = torch.rand(1, 64, 1) < 0.6
    better = ScoredBoxes(0.4 + 0.1 * is_object, boxes)
    worse = ScoredBoxes(0.1 + 0.8 * torch.rand(1, 64, 1), boxes + 0.005 * torch.randn_like(boxes))
    kernel, nano = (worse, better) if is_nano_better else (better, worse)
    object_boxes = 100 * cxcywh_to_xyxy(boxes[0, is_object.flatten()])
    ground_truth = GroundTruth.from_arrays(object_boxes, [0] * len(object_boxes))
    sample = FusionSample(kernel, kernel, nano, Tile((0, 0, 100, 100), (100, 100)), ground_truth)

    weights = FusionScorer([sample], hqp.CascadeHqpImageProcessor(), ["object"]).choose_weights()

    assert (
        (min(weights.score, weights.box) > 0.6) if is_nano_better else (max(weights.score, weights.box) < 0.3)
    )
