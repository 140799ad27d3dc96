"""Fine-tuning of the backbone."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import TrainingArguments

import cascade_hqp as hqp
from cascade_hqp.io.provenance import compute_image_digests
from cascade_hqp.training import backbone_tuning, presets
from cascade_hqp.training.checkpoint import TrainingSummary
from cascade_hqp.training.pipeline import TrainingState
from cascade_hqp.training.stages import backbone, fine_tuning
from cascade_hqp.training.trainer import CascadeHqpTrainer
from tests.support.tiny import create_rectangle_dataset

TRAIN = create_rectangle_dataset([1, 2, 2, 3] * 2)
SETTINGS = hqp.TrainingSettings(nano=False, flip=False, tune_backbone=True, epochs=1, batch_size=4)


@pytest.fixture(autouse=True)
def _shorten_training(monkeypatch, use_tiny_bases, skip_training_curves):
    stages = [stage for stage in presets.PRESET_STAGES["base"] if stage is not fine_tuning.fine_tune_network]
    monkeypatch.setitem(presets.PRESET_STAGES, "base", stages)


def list_changed_backbone_weights(checkpoint, base):
    before, after = (
        hqp.CascadeHqpForObjectDetection.from_pretrained(path).model.backbone.state_dict()
        for path in (base, checkpoint)
    )
    return [name for name in before if not torch.equal(before[name], after[name])]


def test_keeps_a_backbone_that_is_scored_on_images_it_has_not_seen(tiny_bases, monkeypatch):
    trained_digests = set()

    def record_images(state, network, images, *arguments):
        trained_digests.update(compute_image_digests(image.get_source() for image in images))
        return backbone_tuning.train_with_backbone(state, network, images, *arguments)

    monkeypatch.setattr(backbone, "train_with_backbone", record_images)

    result = hqp.train_detector(TRAIN, "out", replace(SETTINGS, keep="last"))

    scored_rows = result.held_out.evaluation.dataset
    assert (len(trained_digests), result.scored_images, result.tuned_backbone) == (6, 2, True)
    assert trained_digests.isdisjoint(compute_image_digests(scored_rows["image"]))
    changed_names = list_changed_backbone_weights("out", tiny_bases[0])
    assert changed_names
    assert not any("embeddings" in name for name in changed_names)
    assert json.loads(Path("out/config.json").read_text())["freeze_backbone"]
    assert ", fine-tuned |" in Path("out/README.md").read_text()


def test_discards_a_backbone_that_validates_worse(tiny_bases, monkeypatch):
    aps = iter([0.5, 0.4])  # The baseline's, then the fine-tuned network's.
    monkeypatch.setattr(fine_tuning, "_compute_mean_ap", lambda fit: next(aps))

    result = hqp.train_detector(TRAIN, "out", SETTINGS)

    assert (result.tuned_backbone, result.scored_images) == (False, 8)
    assert list_changed_backbone_weights("out", tiny_bases[0]) == []


@pytest.mark.parametrize(("ap_without_sam", "expected"), [(0.4, (True, 0.5)), (0.51, (False, 0.51))])
def test_runs_sam_only_if_it_adds_to_a_fine_tuned_backbone(ap_without_sam, expected):
    state = TrainingState(SETTINGS, None, hqp.CascadeHqpImageProcessor())
    state.summary = TrainingSummary(
        method="fine-tuned",
        tuned_backbone=True,
        train_images=8,
        scores={"ap": 0.5},
        scores_without_sam={"ap": ap_without_sam},
    )

    backbone.drop_unneeded_sam(state)

    assert (state.processor.use_sam, state.summary.scores["ap"]) == expected


@pytest.mark.parametrize("changes", [{"quick": True}, {"preset": "nano"}])
def test_rejects_a_request_that_no_stage_would_follow(changes):
    with pytest.raises(hqp.InputError, match="--tune-backbone needs the base preset"):
        hqp.train_detector(TRAIN, "out", replace(SETTINGS, **changes))


def test_few_images_leave_the_backbone_frozen(monkeypatch):
    monkeypatch.delattr(backbone, "train_with_backbone")

    assert not hqp.train_detector(TRAIN, "out", replace(SETTINGS, tune_backbone=None)).tuned_backbone


def test_learning_rate_rises_geometrically_through_the_backbone():
    layers = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(2))
    parts = torch.nn.ModuleDict({"embeddings": torch.nn.Linear(1, 1), "layers": layers})
    model = torch.nn.ModuleDict(
        {"model": torch.nn.ModuleDict({"backbone": parts}), "head": torch.nn.Linear(1, 1)}
    )
    arguments = TrainingArguments("out", learning_rate=1, use_cpu=True)

    trainer = CascadeHqpTrainer(model, arguments, backbone_rate_factor=0.5, backbone_input_factor=0.04)

    rates = {x: group["lr"] for group in trainer.create_optimizer().param_groups for x in group["params"]}
    modules = parts["embeddings"], *layers, model["head"]
    assert [rates[module.weight] for module in modules] == pytest.approx([0.02, 0.1, 0.5, 1])
