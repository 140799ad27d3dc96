"""`--init`: retained classes and bounded centers. Also which images count in a reported score."""

import json

import pytest
import torch

import cascade_hqp as hqp
from cascade_hqp.data.classes import reindex_classes
from cascade_hqp.data.schema import get_ground_truths
from cascade_hqp.model.network.kernel import compute_gaussian_kernel
from cascade_hqp.training import trainer_runner
from cascade_hqp.training.incremental import IncrementalTrainer, LabeledImage
from cascade_hqp.training.inheritance import find_retained_overlaps
from cascade_hqp.training.initialization import load_checkpoint
from cascade_hqp.training.kernel_head.prior import prune_centers
from tests.support.tiny import BASE, create_rectangle_dataset, save_tiny_checkpoint

pytestmark = pytest.mark.usefixtures("skip_training_curves")

OLD, NEW, TEST = (create_rectangle_dataset([3, 4, 4], seed=seed) for seed in range(3))


@pytest.fixture(scope="module")
def quick_settings(tmp_path_factory):
    base = save_tiny_checkpoint(tmp_path_factory.mktemp("model") / "base", ["object"], **BASE)
    return hqp.TrainingSettings(init=base, quick=True, flip=False)


@pytest.fixture(scope="module")
def red_model(quick_settings, tmp_path_factory):
    return hqp.train_detector(
        reindex_classes(OLD, ["red"]), tmp_path_factory.mktemp("red"), quick_settings
    ).directory


def predict_proposal_logits(checkpoint, name):
    """Return one class's logits for the four proposals of each test image."""
    model, processor = load_checkpoint(checkpoint)
    inputs = hqp.DetectionCollator(processor)(list(TEST))
    del inputs["labels"]
    return model(**inputs).logits[:, :4, model.config.label2id[name]]


@pytest.mark.parametrize("options", [{"quick": True}, {"epochs": 2, "keep": "last"}])
def test_retained_class_keeps_logits(red_model, options):
    result = hqp.train_detector(
        reindex_classes(NEW, ["blue"]), "out", hqp.TrainingSettings(init=red_model, flip=False, **options)
    )
    detector = hqp.Detector.from_pretrained(result.directory)
    assert detector.class_names == ["blue", "red"]
    assert detector.score_threshold == hqp.Detector.from_pretrained(red_model).score_threshold
    assert hqp.evaluate_detector(detector, TEST).scores["ap50"] > 0.9
    expected = predict_proposal_logits(red_model, "red")
    torch.testing.assert_close(predict_proposal_logits(result.directory, "red"), expected, atol=0.05, rtol=0)


def test_incremental_trainer_saves_retained_classes_without_detecting_them(red_model, tmp_path):
    blue = reindex_classes(NEW, ["blue"])
    for row in blue:
        row["image"].save(row["file_name"])
    examples = [LabeledImage(*pair) for pair in zip(blue["file_name"], get_ground_truths(blue), strict=True)]
    fitted_detector = IncrementalTrainer(red_model).fit_detector(examples, ["blue"])
    fitted_detector.save(tmp_path / "saved")
    assert fitted_detector.detect(examples[0].image).labels.unique().tolist() == [0]
    assert hqp.Detector.from_pretrained(tmp_path / "saved").class_names == ["blue", "red"]


def test_retraining_on_same_images_adds_no_score_or_centers(red_model):
    result = hqp.train_detector(
        reindex_classes(OLD, ["red"]), "out", hqp.TrainingSettings(init=red_model, quick=True, flip=False)
    )
    before, after = (hqp.CascadeHqpConfig.from_pretrained(path) for path in (red_model, result.directory))
    assert result.scores == {"score_threshold": before.score_threshold}
    assert "starting checkpoint was trained on these images" in (result.directory / "README.md").read_text()
    assert after.kernel_centres <= before.kernel_centres


def test_model_labelled_images_are_counted_but_not_scored(quick_settings):
    features = NEW.features.copy()
    features["objects"]["score"] = features["objects"]["area"]
    model_labelled = NEW.map(
        lambda objects: {"objects": objects | {"score": [0.5] * len(objects["bbox"])}},
        input_columns="objects",
        features=features,
    )
    mixed = hqp.train_detector([OLD.take(2), model_labelled], "mixed", quick_settings)
    assert mixed.scored_images == 2
    assert "5, of which 3 are model-labelled" in (mixed.directory / "README.md").read_text()
    alone = hqp.train_detector(model_labelled, "alone", quick_settings)
    summary = json.loads((alone.directory / "training.json").read_text())
    assert (list(summary["scores"]), summary["horizontal_flip"]) == (["score_threshold"], False)


def test_validation_copies_of_training_images_are_not_scored(quick_settings):
    result = hqp.train_detector({"train": OLD, "validation": OLD.select([0, 1] * 10)}, "out", quick_settings)
    assert (result.validation_images, result.scored_images) == (None, 3)


def test_retained_overlaps_include_new_classes_and_old_pairs():
    # Label 0 is new, label 1 is the old label 2, and labels 2 and 3 are retained.
    assert find_retained_overlaps([[1, 2]], [None, 2, 0, 1], 2) == [[0, 2], [0, 3], [1, 3]]


def test_pruning_near_duplicate_centers_preserves_outputs():
    generator = torch.Generator().manual_seed(0)
    distinct = torch.randn(200, 8, generator=generator)
    centers = torch.cat([distinct, distinct[:20] + 1e-3, distinct[20:60]])
    weights = torch.randn(3, len(centers), generator=generator)
    pruned_centers, pruned_weights = prune_centers(centers, weights, 215, torch.ones(3))
    assert len(pruned_centers) == 215
    expected = compute_gaussian_kernel(distinct, centers) @ weights.T
    torch.testing.assert_close(
        compute_gaussian_kernel(distinct, pruned_centers) @ pruned_weights.T, expected, atol=0.1, rtol=0
    )


def test_loader_workers_divide_cores_among_local_processes(monkeypatch):
    monkeypatch.setattr(trainer_runner.os, "sched_getaffinity", lambda _: range(24), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert trainer_runner.count_loader_workers() == 6
