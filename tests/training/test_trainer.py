"""An unmodified `Trainer` with our collator and metrics."""

import pytest
import torch

import cascade_hqp as hqp
from scripts.examples import finetune_with_trainer
from tests.support.tiny import (
    COLORS,
    create_rectangle_dataset,
    create_tiny_model,
    create_tiny_resnet_config,
    save_tiny_checkpoint,
)
from tests.support.trainers import PROCESSOR, UNEVEN_BOX_COUNTS, create_trainer, train_one_step_and_evaluate


def test_gradient_accumulation_matches_single_batch(tmp_path):
    expected, _ = train_one_step_and_evaluate(tmp_path, [2] * 4, per_device_train_batch_size=4)
    accumulated, _ = train_one_step_and_evaluate(
        tmp_path, [2] * 4, per_device_train_batch_size=2, gradient_accumulation_steps=2
    )
    torch.testing.assert_close(accumulated, expected, atol=1e-5, rtol=0)
    assert not torch.equal(
        expected["model.class_head.fit.bias"], create_tiny_model().state_dict()["model.class_head.fit.bias"]
    )


@pytest.mark.parametrize("batch_eval_metrics", [False, True])
def test_metrics_on_uneven_batches_match_evaluate(tmp_path, batch_eval_metrics):
    model = create_tiny_model()
    scores = create_trainer(tmp_path, model, None, batch_eval_metrics=batch_eval_metrics).evaluate()
    processor = hqp.CascadeHqpImageProcessor(size=dict(PROCESSOR.size))
    expected = hqp.evaluate_detector(
        hqp.Detector(model, processor, dtype=torch.float32),
        create_rectangle_dataset(UNEVEN_BOX_COUNTS, seed=1),
    )
    assert 0 < expected.scores["ap"] < 1
    for name in ("ap", "ap75", "ar100", "voc07_map50"):
        assert scores[f"eval_{name}"] == pytest.approx(expected.scores[name])


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    weights = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        model = create_tiny_model(freeze_backbone=False)
        options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
        trainer = create_trainer(
            tmp_path,
            model,
            create_rectangle_dataset(UNEVEN_BOX_COUNTS),
            per_device_train_batch_size=1,
            **options,
        )
        trainer.train(resume_from_checkpoint=resume)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_scales_backbone_learning_rate_and_logs_loss_terms(tmp_path):
    model = create_tiny_model(backbone=create_tiny_resnet_config(), freeze_backbone=False)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    options = {"max_steps": 1, "learning_rate": 0.01, "logging_steps": 1}
    trainer = create_trainer(
        tmp_path, model, create_rectangle_dataset([2, 2]), hqp.CascadeHqpTrainer, **options
    )
    trainer.train()

    # Adam's first step changes a weight by the learning rate.
    updates = {
        name: (weight - before[name]).abs().max().item() for name, weight in model.state_dict().items()
    }
    assert max(update for name, update in updates.items() if "backbone" in name) == pytest.approx(
        0.001, rel=0.01
    )
    assert max(updates.values()) == pytest.approx(0.01, rel=0.01)
    log = trainer.state.log_history[0]
    assert sum(part for name, part in log.items() if name.startswith("loss_")) == pytest.approx(
        log["loss"], rel=1e-3
    )


def test_example_script_learns_new_classes(tmp_path):
    checkpoint = save_tiny_checkpoint(tmp_path / "tiny", ["cat", "dog", "bird"], trained=False)
    splits = {
        "train": create_rectangle_dataset([1, 2, 3, 2] * 2),
        "validation": create_rectangle_dataset([2] * 4, seed=1),
    }
    hqp.save_detection_dataset(splits, tmp_path / "data", to="parquet")
    paths = [f"--data={tmp_path / 'data'}", f"--checkpoint={checkpoint}", f"--output_dir={tmp_path / 'out'}"]
    options = ["--num_train_epochs=15", "--learning_rate=0.01", "--save_strategy=no", "--use_cpu"]
    metrics = finetune_with_trainer.main([*paths, *options])
    assert metrics["eval_ap50"] > 0.9
    assert hqp.Detector.from_pretrained(tmp_path / "out").class_names == list(COLORS)
