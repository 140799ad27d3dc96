"""`train` from a pretrained checkpoint: the kernel head fit, fine-tuning, and the choice between them."""

import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import pipeline

import cascade_hqp as hqp
from cascade_hqp.data.classes import reindex_classes
from cascade_hqp.data.schema import get_ground_truths
from cascade_hqp.io.provenance import load_training_images
from cascade_hqp.model.network import backbone
from cascade_hqp.proposals.settings import PRESETS
from cascade_hqp.training import initialization
from cascade_hqp.training.incremental import IncrementalTrainer, LabeledImage
from cascade_hqp.training.stages import fine_tuning, kernel_head
from cascade_hqp.training.trainer import CascadeHqpTrainer
from tests.support.tiny import (
    BASE,
    SIZES,
    create_rectangle_dataset,
    create_tiny_vit_config,
    save_tiny_checkpoint,
)

pytestmark = pytest.mark.usefixtures("skip_training_curves")

TRAIN, TEST = create_rectangle_dataset([1, 2, 0, 3] * 2), create_rectangle_dataset([2, 1] * 2, seed=1)
TWELVE_OBJECTS = create_rectangle_dataset([4] * 3)
VALIDATION = {"validation": create_rectangle_dataset([2] * 2, seed=2)}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model") / "base", ["object"], **BASE)


@pytest.fixture(autouse=True)
def _patch_base_checkpoint(base, monkeypatch):
    monkeypatch.setattr(initialization, "base_checkpoint", lambda: base)


def compute_ap50(checkpoint):
    return hqp.evaluate_detector(hqp.Detector.from_pretrained(checkpoint), TEST).scores["ap50"]


def test_quick_fits_all_images_without_gradient_steps(base, cli, tmp_path):
    hqp.save_detection_dataset({"train": TRAIN}, tmp_path / "data", to="parquet")
    output = cli("train", tmp_path / "data", "--out", tmp_path / "out", "--quick").output

    assert "By cross-validation over 8 images" in output
    assert "With --no-sam" in output
    assert compute_ap50(tmp_path / "out") > 0.9
    assert len(load_training_images(tmp_path / "out")) == 8
    before, after = (load_file(directory / "model.safetensors") for directory in (base, tmp_path / "out"))
    assert all(
        torch.equal(tensor, after[name])
        for name, tensor in before.items()
        if "class_head" not in name and "probe" not in name
    )
    row = TEST[0]
    detector = hqp.Detector.from_pretrained(tmp_path / "out")
    (detections,) = detector(
        row["image"], [hqp.Proposals(get_ground_truths(TEST)[0].boxes_xyxy, torch.ones(2))]
    )
    assert sorted(detector.confident(detections).labels.tolist()) == sorted(row["objects"]["category"])


@pytest.mark.parametrize(
    ("validation", "gain", "method"),
    [
        (VALIDATION, 0.01, "solved"),
        (VALIDATION, 0.03, "fine-tuned"),
        # Trials on twelve objects may lose 0.3 / 12 ** 0.5 = 0.087 of the mean.
        ({}, -0.16, "solved"),
        ({}, -0.14, "fine-tuned"),
    ],
)
def test_keeps_fine_tuning_only_if_mean_score_improves(base, tmp_path, monkeypatch, gain, method, validation):
    def create_scores(head_fit, gain):
        # The base checkpoint has equal logits for all classes.
        is_tuned = not head_fit.held_out[0][1].view.logits.diff().eq(0).all()
        return dict.fromkeys(("ap", "ap50", "ap75", "voc07_map50"), 0.5 + gain * bool(is_tuned))

    monkeypatch.setattr(
        fine_tuning.KernelHeadFit, "scores", property(lambda head_fit: create_scores(head_fit, -0.02))
    )
    monkeypatch.setattr(
        fine_tuning.KernelHeadFit,
        "scores_without_sam",
        property(lambda head_fit: create_scores(head_fit, gain)),
    )
    monkeypatch.setattr("cascade_hqp.training.data.HELD_OUT_IMAGES", range(2, 201))
    result = hqp.train_detector(
        {"train": TWELVE_OBJECTS} | validation,
        tmp_path / "out",
        hqp.TrainingSettings(epochs=2, flip=False, nano=False),
    )
    before, after = (
        load_file(directory / "model.safetensors")["model.box_head.mlp.2.weight"]
        for directory in (base, result.directory)
    )
    assert (result.method, torch.equal(before, after)) == (method, method == "solved")
    assert result.validation_images == (2 if validation else None)


def test_trials_use_disjoint_images_and_interrupted_run_resumes(tmp_path, monkeypatch):
    settings = hqp.TrainingSettings(epochs=3, keep="last", flip=False, nano=False)
    train = create_rectangle_dataset([4, 3, 0, 4])
    training_calls = []

    def record_training(trainer, original=CascadeHqpTrainer.train, **options):
        training_calls.append(set(trainer.train_dataset.rows["image_id"]))
        if len(training_calls) == 5:
            raise KeyboardInterrupt
        return original(trainer, **options)

    monkeypatch.setattr(CascadeHqpTrainer, "train", record_training)
    hqp.train_detector(train, tmp_path / "uninterrupted", settings)
    assert not training_calls[0] & training_calls[1]
    assert training_calls[0] | training_calls[1] == training_calls[2] == set(range(4))
    with pytest.raises(KeyboardInterrupt):
        hqp.train_detector(train, tmp_path / "resumed", settings)
    hqp.train_detector(train, tmp_path / "resumed", settings)
    expected_weights, resumed_weights = (
        load_file(tmp_path / name / "model.safetensors") for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(resumed_weights, expected_weights, atol=0, rtol=0)
    assert compute_ap50(tmp_path / "resumed") > 0.9


def test_single_trial_excludes_all_held_out_images(tmp_path, monkeypatch):
    training_calls = []

    def record_training(trainer, original=CascadeHqpTrainer.train, **options):
        training_calls.append(len(trainer.train_dataset))
        return original(trainer, **options)

    monkeypatch.setattr(CascadeHqpTrainer, "train", record_training)
    for stage_module in (fine_tuning, kernel_head):
        monkeypatch.setattr(stage_module, "HELD_OUT_IMAGES", range(2, 4))
    hqp.train_detector(
        TRAIN, tmp_path / "out", hqp.TrainingSettings(epochs=1, keep="last", flip=False, nano=False)
    )
    assert training_calls == [5, 8]


@pytest.mark.parametrize(
    ("stored", "zoom", "expected"),
    [("sparse", 1.3, "sparse"), ("fast", 1.6, "thorough"), ("fast", 3, "thorough"), ("paper", 3, "paper")],
)
def test_selects_sam_preset_by_scale_factor(base, tmp_path, monkeypatch, stored, zoom, expected):
    directory = shutil.copytree(base, tmp_path / "stored")
    hqp.CascadeHqpImageProcessor(sam=stored).save_pretrained(directory)
    monkeypatch.setattr(initialization, "estimate_scale_factor", lambda *_: zoom)
    _, processor = initialization.initialize_detector(
        hqp.TrainingSettings(init=directory), TRAIN, torch.device("cpu")
    )
    assert processor.proposal_settings == PRESETS[expected]


def test_kernel_head_checkpoint_transfers_classes_and_supports_backward(tmp_path):
    quick = hqp.TrainingSettings(quick=True, flip=False)
    first = hqp.train_detector(TWELVE_OBJECTS, tmp_path / "first", quick).directory
    model, processor = initialization.load_checkpoint(first)
    inputs = hqp.DetectionCollator(processor)([TEST[0]])
    swapped = initialization.copy_with_classes(model, ["green", "Blue", "red"])
    torch.testing.assert_close(swapped(**inputs).logits[..., 1:], model(**inputs).logits.flip(-1))

    second = hqp.train_detector(
        reindex_classes(TEST.take(1), ["blue", "red"]), "second", replace(quick, init=first)
    )
    assert len(load_training_images(second.directory)) == 4
    assert "ap" not in second.scores
    assert "too few images" in (second.directory / "README.md").read_text()

    other = hqp.CascadeHqpForObjectDetection.from_pretrained(
        first, id2label=dict(enumerate("abc")), ignore_mismatched_sizes=True
    )
    assert other.model.kernel_head is None
    for names in (["cat", "dog"], ["blue", "red"]):
        renamed = hqp.CascadeHqpForObjectDetection.from_pretrained(first, id2label=dict(enumerate(names)))
        assert (renamed.model.kernel_head is None) == ("cat" in names)
    torch.testing.assert_close(renamed(**inputs).logits, model(**inputs).logits.flip(-1))
    other.train()(**inputs).loss.backward()
    assert other.model.class_head.classifier.weight.grad.any()


def test_checkpoint_stores_scale_factor(tmp_path):
    directory = hqp.train_detector(
        TWELVE_OBJECTS, tmp_path / "out", hqp.TrainingSettings(quick=True, zoom=1.3, flip=False)
    ).directory
    assert json.loads((directory / "preprocessor_config.json").read_text())["zoom"] == 1.3
    image = TEST[0]["image"]
    (detections,) = hqp.Detector.from_pretrained(directory)(image)
    scores = [
        result["score"] for result in pipeline("object-detection", model=str(directory))(image, threshold=0)
    ]
    assert scores == detections.scores.tolist()


def test_custom_architecture_trains_from_scratch_and_rejects_quick(tmp_path, caplog):
    from transformers import AutoModel

    AutoModel.from_config(create_tiny_vit_config()).save_pretrained(tmp_path / "backbone")
    settings = hqp.TrainingSettings(backbone=tmp_path / "backbone", model=SIZES)
    with caplog.at_level(logging.WARNING):
        model, _ = initialization.initialize_detector(settings, TRAIN, torch.device("cpu"))
    assert model.config.self_attention
    with pytest.raises(hqp.InputError, match="--quick needs a pretrained"):
        initialization.initialize_detector(replace(settings, quick=True), TRAIN, torch.device("cpu"))
    for name, value in (("hidden_size", 8), ("decoder_layers", 4), ("num_attention_heads", 4)):
        with pytest.raises(hqp.InputError, match=f"{name} don't fit"):
            initialization.initialize_detector(hqp.TrainingSettings(model={name: value}), TRAIN, "cpu")


def test_fitted_detector_matches_checkpoint_and_correction_recomputes_one_image(base, tmp_path, monkeypatch):
    # Features are cached in bfloat16, and that rounding can swap two of a random network's proposals.
    stages = backbone._concatenate_stages
    monkeypatch.setattr(backbone, "_concatenate_stages", lambda *inputs: stages(*inputs).bfloat16().float())
    paths = [tmp_path / f"{index}.png" for index in range(len(TRAIN))]
    for path, row in zip(paths, TRAIN, strict=True):
        row["image"].save(path)
    examples = [LabeledImage(*pair) for pair in zip(paths, get_ground_truths(TRAIN), strict=True)]
    trainer = IncrementalTrainer(base)
    names = ["red", "blue"]
    fitted_detector = trainer.fit_detector(examples[:-1], names)
    fitted_detector.save(tmp_path / "saved")

    (expected,) = hqp.Detector.from_pretrained(tmp_path / "saved")(paths[-1])
    torch.testing.assert_close(
        fitted_detector.detect(paths[-1]).scores[:3], expected.scores[:3], atol=0.03, rtol=0
    )
    assert all(detections is not None for detections in fitted_detector.held_out_detections)

    decode_calls, embed_calls = [], []
    cache = trainer._cache
    networks, embedder = cache.components
    for box_embedder in (embedder.box_embedder, cache.flip_embedder):
        box_embedder.register_forward_hook(lambda *_: embed_calls.append(1))
    network = networks.get_network(cache.fitted_folds[str(paths[1])])
    network.model.proposal_head.register_forward_hook(lambda *_: decode_calls.append(1))
    corrected = replace(examples[1], ground_truth=examples[1].ground_truth[:1], is_complete=False)
    assert (
        trainer.fit_detector([examples[0], corrected, *examples[2:-1]], names).held_out_detections[1] is None
    )
    assert len(decode_calls) == 2  # The image and its horizontal flip.
    assert len(embed_calls) == 4  # Each for the flip test and for the regression.
