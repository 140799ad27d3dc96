"""`train --preset nano`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import cascade_hqp as hqp
from cascade_hqp.io.provenance import compute_image_digests, load_training_images
from cascade_hqp.training import initialization
from cascade_hqp.training.stages import distillation
from tests.support.nano import save_tiny_nano
from tests.support.scenes import ColorDetector
from tests.support.tiny import create_rectangle_dataset

pytestmark = pytest.mark.usefixtures("skip_training_curves", "use_tiny_bases")

TRAIN = create_rectangle_dataset([1, 2, 2, 3] * 2)
UNLABELLED = create_rectangle_dataset([2, 1], seed=1)
TEST = create_rectangle_dataset([2, 1] * 2, seed=2)


def save_images(dataset, directory):
    Path(directory).mkdir(exist_ok=True)
    paths = [Path(directory, f"{index}.png") for index in range(len(dataset))]
    for row, path in zip(dataset, paths, strict=True):
        row["image"].save(path)
    return paths


def create_settings(**changes):
    return hqp.TrainingSettings(**{"preset": "nano", "image_size": 64, "epochs": 2, "flip": False} | changes)


def test_trains_on_labelled_and_unlabelled_images(cli):
    hqp.save_detection_dataset({"train": TRAIN}, "data", to="parquet")
    unlabelled_files = save_images(UNLABELLED, "unlabelled")
    options = ["--image-size", 64, "--epochs", 60, "--learning-rate", 0.01, "--no-flip"]

    output = cli(
        "train", "data", "--preset", "nano", "--unlabelled", "unlabelled", "--out", "out", *options
    ).output

    assert "On 2 images that neither model had been trained on" in output
    assert "Its teacher" in output
    detector = hqp.Detector.from_pretrained("out")
    assert detector.proposal_settings is None
    assert hqp.evaluate_detector(detector, TEST).scores["ap50"] > 0.45
    assert len(load_training_images("out")) == len(TRAIN) + len(UNLABELLED)
    assert load_training_images("out").issuperset(compute_image_digests(unlabelled_files))
    assert "model-labelled by a teacher | 2" in Path("out/README.md").read_text()


def test_scored_images_reach_neither_the_teacher_nor_the_trial(monkeypatch):
    save_images(TRAIN, "copies")
    save_images(UNLABELLED, "unlabelled")
    trained_digests, teacher_digests, scored_digests = [], [], []

    def record_examples(state, run_name, model, examples, schedule):
        sources = [image.get_source() for image in examples.images.annotated_images]
        trained_digests.append(set(compute_image_digests(sources)))
        if run_name == "trial":
            scored_digests.extend(compute_image_digests(state.distillation.split.validation["image"]))
        return [{"epoch": 1}]

    def record_teacher_data(settings, train, device):
        teacher_digests.append(set(compute_image_digests(train["image"])))
        return initialization.initialize_detector(settings, train, device)

    monkeypatch.setattr(distillation, "run_trainer", record_examples)
    monkeypatch.setattr(distillation, "initialize_detector", record_teacher_data)
    result = hqp.train_detector(TRAIN, "out", create_settings(unlabelled=["copies", "unlabelled"]))

    assert len(scored_digests) == result.scored_images == 2
    assert [len(digests) for digests in trained_digests] == [6 + 2, 8 + 2]
    for trial_digests, final_digests in (trained_digests, teacher_digests):
        assert trial_digests.isdisjoint(scored_digests)
        assert final_digests.issuperset(scored_digests)


def test_a_teacher_that_knows_the_labelled_images_leaves_no_score():
    hqp.train_detector(TRAIN, "teacher", hqp.TrainingSettings(quick=True, flip=False))
    save_images(UNLABELLED, "unlabelled")

    result = hqp.train_detector(TRAIN, "out", create_settings(unlabelled=["unlabelled"], teacher="teacher"))

    assert result.unlabelled_images == len(UNLABELLED)
    assert "ap" not in result.scores
    assert "no score" in result.score_note


def test_a_resumed_run_ends_with_the_same_weights(monkeypatch, tmp_path):
    monkeypatch.setattr("cascade_hqp.training.trainer_runner._MIN_STEPS_BETWEEN_SAVES", 2)
    teacher = ColorDetector()
    teacher.name = str(tmp_path)  # A name that is no directory would be looked up on the Hub.
    settings, progress = create_settings(epochs=6, flip=True, teacher=teacher), []

    def interrupt_training(stage_name, completed_count, total_count):
        if (stage_name, completed_count) == ("train_student", 3):
            raise KeyboardInterrupt

    hqp.train_detector(TRAIN, "whole", settings)
    with pytest.raises(KeyboardInterrupt):
        hqp.train_detector(TRAIN, "resumed", settings, on_progress=interrupt_training)
    hqp.train_detector(TRAIN, "resumed", settings, on_progress=lambda *event: progress.append(event))

    assert [count for name, count, total in progress if (name, total) == ("train_student", 4)] == [3, 4]
    torch.testing.assert_close(load_file("resumed/model.safetensors"), load_file("whole/model.safetensors"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quick": True}, "--quick does not apply to the nano model"),
        ({"unlabelled": ["missing"]}, "missing does not exist"),
        ({"init": "other-classes"}, "lacks these classes of --init: cat"),
        ({"init": "base"}, "pass it as --teacher"),
    ],
)
def test_rejects_settings_that_do_not_fit(changes, message):
    save_images(UNLABELLED, "unlabelled")
    if changes.get("init") == "other-classes":
        save_tiny_nano("other-classes", class_names=["red", "cat"])

    with pytest.raises(hqp.InputError, match=message):
        hqp.train_detector(TRAIN, "out", create_settings(**changes))
