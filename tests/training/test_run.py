"""`train`, `propose` and the demo, end to end on tiny models."""

import json
from dataclasses import replace

import pytest
import torch
from datasets import DatasetDict
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModel
from typer.testing import CliRunner

import cascade_hqp as hqp
from cascade_hqp.cli import app
from cascade_hqp.cli.demo_run import run_demo
from cascade_hqp.data.classes import reindex_classes
from cascade_hqp.data.schema import create_detection_features, get_coco_category_ids, transform_column
from cascade_hqp.proposals.settings import PRESETS
from cascade_hqp.training.data import TrainingData
from cascade_hqp.training.initialization import initialize_detector
from cascade_hqp.training.scoring import DetectionMetrics
from cascade_hqp.training.trainer import CascadeHqpTrainer
from tests.support.tiny import (
    SIZES,
    create_rectangle_dataset,
    create_tiny_resnet_config,
    create_tiny_sam,
    save_tiny_checkpoint,
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(save_tiny_checkpoint(tmp_path_factory.mktemp("model") / "tiny", trained=False))


@pytest.fixture(scope="module")
def data():
    return DatasetDict(
        train=create_rectangle_dataset([1, 2, 0, 3] * 2), validation=create_rectangle_dataset([2] * 4, seed=1)
    )


@pytest.fixture
def tiny_presets(tmp_path, monkeypatch):
    """Every proposal preset, shrunk to a tiny SAM."""
    create_tiny_sam().save_pretrained(tmp_path / "sam")
    for points, (name, preset) in enumerate(PRESETS.items(), start=4):
        tiny_preset = replace(
            preset,
            model=str(tmp_path / "sam"),
            scales=(hqp.Scale(64, points),),
            min_stability=0,
            min_predicted_iou=0,
        )
        monkeypatch.setitem(PRESETS, name, tiny_preset)


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_train_preserves_class_names_and_ids_in_predictions(checkpoint, data, tmp_path):
    names = ["unused parent", "red", "<b>[x](y)"]
    objects = create_detection_features(names, ids=[0, 3, 90], from_coco=True)["objects"]
    renamed = {
        name: transform_column(reindex_classes(split, ["", "red", "blue"]), "objects", lambda x: x, objects)
        for name, split in data.items()
    }
    hqp.save_detection_dataset(renamed, tmp_path / "data", to="parquet")
    output_directory = tmp_path / "out"
    invoke_cli(
        "train",
        tmp_path / "data",
        "--out",
        output_directory,
        "--init",
        checkpoint,
        "--no-keep-classes",
        "--no-flip",
        "--epochs",
        8,
        "--learning-rate",
        0.01,
    )

    assert {path.suffix for path in output_directory.iterdir()} == {
        ".html",
        ".json",
        ".md",
        ".png",
        ".py",
        ".safetensors",
        ".txt",
    }
    config = hqp.CascadeHqpConfig.from_pretrained(output_directory)
    assert (list(config.id2label.values()), config.category_ids) == (["red", "<b>[x](y)"], [3, 90])
    assert (
        config.score_threshold
        == json.loads((output_directory / "training.json").read_text())["scores"]["score_threshold"]
    )
    card = (output_directory / "README.md").read_text()
    assert "<b>" not in card
    assert str(tmp_path.parent) not in card
    invoke_cli(
        "evaluate",
        output_directory,
        tmp_path / "data",
        "--json",
        tmp_path / "s.json",
        "--save-results",
        tmp_path / "r.json",
    )
    assert json.loads((tmp_path / "s.json").read_text())["ap50"] > 0.9
    confident = [
        row for row in json.loads((tmp_path / "r.json").read_text()) if row["score"] >= config.score_threshold
    ]
    assert {row["category_id"] for row in confident} == {3, 90}


def test_category_ids_match_the_dataset_when_its_first_class_is_empty(data):
    dataset = reindex_classes(data["train"], ["empty", "red", "blue"], [0, 1, 2])

    train = TrainingData.from_sources(dataset, None).train

    assert get_coco_category_ids(dataset) == [1, 2, 3]
    assert get_coco_category_ids(train) == [2, 3]


@pytest.mark.usefixtures("skip_training_curves")
def test_run_interrupted_during_save_resumes_to_same_weights(checkpoint, data, tmp_path, monkeypatch):
    settings = hqp.TrainingSettings(init=checkpoint, epochs=3, learning_rate=0.01, keep="last")
    hqp.train_detector(data, tmp_path / "uninterrupted", settings)

    def raise_disk_full(trainer, *args, original=CascadeHqpTrainer._save_rng_state):
        if trainer.state.epoch > 1:
            raise OSError("No space left on device")
        original(trainer, *args)

    with monkeypatch.context() as patch:
        patch.setattr(CascadeHqpTrainer, "_save_rng_state", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            hqp.train_detector(data, tmp_path / "resumed", settings)
    with pytest.raises(hqp.InputError, match="epochs was 3, now 5"):
        hqp.train_detector(data, tmp_path / "resumed", replace(settings, epochs=5))
    with pytest.raises(hqp.InputError, match="other settings: data was"):
        hqp.train_detector(
            DatasetDict(data | {"train": create_rectangle_dataset([1] * 8)}), tmp_path / "resumed", settings
        )
    hqp.train_detector(data, tmp_path / "resumed", settings)

    expected_weights, resumed_weights = (
        load_file(tmp_path / name / "model.safetensors") for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(resumed_weights, expected_weights, atol=0, rtol=0)
    with pytest.raises(hqp.InputError, match="already exists"):
        hqp.train_detector(data, tmp_path / "resumed", settings)


@pytest.mark.usefixtures("skip_training_curves")
@pytest.mark.parametrize(("last_ap", "expected_epoch"), [(0.2, 2), (0.59, 4)])
def test_early_stopping_restores_weights_only_if_gain_exceeds_noise(
    checkpoint, data, tmp_path, monkeypatch, last_ap, expected_epoch
):
    scores = iter([0.2, 0.6, 0.3, last_ap])
    weights = []

    def compute_mock_metrics(metrics, prediction, compute_result, original=DetectionMetrics.__call__):
        return original(metrics, prediction, compute_result) | (
            {"ap": next(scores)} if compute_result else {}
        )

    def record_weights(trainer, *args, original=CascadeHqpTrainer.evaluate, **kwargs):
        weights.append(trainer.model.model.class_head.probe.weight.detach().clone())
        return original(trainer, *args, **kwargs)

    monkeypatch.setattr(DetectionMetrics, "__call__", compute_mock_metrics)
    monkeypatch.setattr(CascadeHqpTrainer, "evaluate", record_weights)
    result = hqp.train_detector(
        data, tmp_path, hqp.TrainingSettings(init=checkpoint, epochs=9, patience=2, flip=False)
    )
    saved = load_file(tmp_path / "model.safetensors")["model.class_head.probe.weight"]
    assert result.epoch == expected_epoch
    assert [torch.equal(saved, weight) for weight in weights] == [
        epoch == expected_epoch for epoch in (1, 2, 3, 4)
    ]


def test_fine_tuning_keeps_weights_of_classes_matched_by_name(data, tmp_path):
    source = save_tiny_checkpoint(tmp_path / "source", ["cat", "Blue", "dog"])
    model, _ = initialize_detector(hqp.TrainingSettings(init=str(source)), data["train"], torch.device("cpu"))
    old = load_file(source / "model.safetensors")["model.class_head.probe.weight"]
    assert torch.equal(
        model.model.class_head.probe.weight, torch.stack([torch.zeros(16), old[1], old[0], old[2]])
    )
    assert model.config.category_ids == [1, 2, 3, 4]


def test_reports_truncated_image_before_writing_output(checkpoint, data, tmp_path):
    hqp.save_detection_dataset(data, tmp_path / "data", to="coco")
    damaged = sorted((tmp_path / "data").rglob("3.png"))[0]
    damaged.write_bytes(damaged.read_bytes()[:500])
    with pytest.raises(hqp.InputError, match=r"3\.png"):
        hqp.train_detector(tmp_path / "data", tmp_path / "out", hqp.TrainingSettings(init=checkpoint))
    assert not (tmp_path / "out").exists()


def test_architecture_is_independent_of_image_count(data, tmp_path):
    AutoModel.from_config(create_tiny_resnet_config()).save_pretrained(tmp_path / "backbone")
    settings = hqp.TrainingSettings(backbone=tmp_path / "backbone", model=SIZES)
    few, many = (
        initialize_detector(settings, data["train"].select([0] * count), torch.device("cpu"))[0]
        for count in (5, 501)
    )
    assert few.config.to_dict() == many.config.to_dict()


@pytest.mark.usefixtures("skip_training_curves")
def test_demo_writes_checkpoint_image_and_export(tmp_path):
    checkpoint = save_tiny_checkpoint(
        tmp_path / "tiny", trained=False, decoder_layers=1, refine_head_proposals=False
    )
    settings = hqp.TrainingSettings(
        init=checkpoint, keep_classes=False, epochs=1, flip=False, model={"proposal_head": True}
    )
    demo = run_demo(tmp_path / "demo", settings, training_image_count=6, test_image_count=2)
    assert "stop" in hqp.Detector.from_pretrained(demo.checkpoint).class_names
    assert demo.evaluation.scores["images"] == 2
    assert Image.open(demo.image_path).size == (1152, 768)
    assert hqp.Detector.from_pretrained(demo.export_path).class_names == hqp.class_names(
        demo.evaluation.dataset
    )
