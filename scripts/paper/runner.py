"""Trains each run once and measures it. Every result is stored, so that a repeated command resumes."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, release_memory, send_to_device
from datasets import Dataset
from transformers import EvalPrediction, set_seed

import cascade_hqp as hqp
from cascade_hqp.core.devices import get_process_state, resolve_device
from cascade_hqp.data.classes import reindex_classes
from cascade_hqp.data.schema import get_column
from cascade_hqp.io.atomic import write_file
from cascade_hqp.proposals.dataset import measure_coverage
from cascade_hqp.training.data import TrainingData
from cascade_hqp.training.initialization import initialize_detector
from scripts.paper.data import PlanData, compute_dataset_digest, take_first_rows
from scripts.paper.plan import Plan
from scripts.paper.schema import Measurement, Run

logger = logging.getLogger(__name__)

type Scores = Mapping[str, Any]


class Runner:
    """One run with one seed. Its last epoch is scored, so no weights are selected on the test images.

    Attributes:
        directory: Holds `checkpoint` and the scores. Its name has a digest of the settings and the data, so that
            a command with other options never reads these results.
    """

    def __init__(self, plan: Plan, data: PlanData, run: Run, seed: int) -> None:
        self._plan = plan
        self._data = data
        self._run = run
        self._seed = seed
        settings = plan.settings
        self._settings = hqp.TrainingSettings(
            preset=settings.preset,
            backbone=settings.backbone_name,
            image_size=settings.image_size,
            model=run.model,
            proposals=settings.proposals,
            sam_model=settings.sam_name,
            epochs=run.epochs,
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            keep="last",
            seed=seed,
        )
        datasets = (data.get_train(run, seed, with_proposals=False), data.get_test(run, with_proposals=False))
        identity = [
            vars(settings) | {"model": dict(run.model), "epochs": run.epochs},
            *map(compute_dataset_digest, datasets),
        ]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        self.directory = plan.output_directory / f"{run.label}-seed-{seed}-{digest[:8]}"
        self._checkpoint = self.directory / "checkpoint"

    def get_scores(self, measurement: Measurement) -> Scores:
        """Return the stored scores, after training and measuring if there are none."""
        if measurement in ("first_epoch", "last_epoch"):
            return self.get_validation_history()[0 if measurement == "first_epoch" else -1]
        path = self.directory / f"{measurement}.json"
        if not _exists_for_main_process(path):
            self._train_checkpoint()
            scores = self._measure_scores(measurement)
            if get_process_state().is_main_process:
                write_file(path, json.dumps(scores, indent=2))
            return scores
        return json.loads(path.read_bytes())

    def get_validation_history(self) -> list[Scores]:
        """Return the `epoch` and the scores of each validation during training."""
        self._train_checkpoint()
        history = json.loads((self._checkpoint / "training.json").read_bytes())["history"]
        return [
            {name.removeprefix("eval_"): value for name, value in entry.items()}
            for entry in history
            if "eval_ap" in entry
        ]

    def _train_checkpoint(self) -> None:
        if _exists_for_main_process(self._checkpoint / "config.json"):
            return
        logger.info(f"Training {self._checkpoint}.")
        # Without a validation split, `train_detector` would hold out a tenth of the training images.
        splits = {
            "train": self._get_dataset(is_train=True),
            "validation": take_first_rows(self._get_dataset(), self._plan.settings.validation_limit),
        }
        hqp.train_detector(splits, self._checkpoint, self._settings)
        release_memory()

    def _get_dataset(self, *, is_train: bool = False) -> Dataset:
        if is_train:
            return self._data.get_train(self._run, self._seed, with_proposals=True)
        return self._data.get_test(self._run, with_proposals=True)

    def _create_initial_detector(self) -> tuple[Any, hqp.CascadeHqpImageProcessor]:
        """Return the model and the processor that `train_detector` starts from."""
        train = TrainingData.from_sources(self._get_dataset(is_train=True), limit=None).train
        set_seed(self._seed)
        return initialize_detector(self._settings, train, resolve_device())

    def _measure_scores(self, measurement: Measurement) -> Scores:
        dataset = self._get_dataset(is_train=measurement.startswith("train_"))
        if measurement.endswith("_before"):
            return _measure_loss_and_ap(*self._create_initial_detector(), dataset)
        detector = hqp.Detector.from_pretrained(self._checkpoint)
        if measurement.endswith("_after"):
            return _measure_loss_and_ap(detector.model, detector.image_processor, dataset)
        if measurement == "refined":
            detector.image_processor = detector.image_processor.with_settings(sam_refinement=True)
        # Every process scores, because a barrier would time out while waiting for the main one.
        evaluation = hqp.evaluate_detector(detector, dataset)
        for note in evaluation.notes:
            logger.info(note)
        if not self._run.points_per_side:
            return evaluation.scores
        coverage = measure_coverage(dataset)
        recalls = {f"recall_{iou}": recall for iou, recall in coverage.recall.items()}
        return {**evaluation.scores, **recalls, "proposal_count": coverage.mean_count}


def count_objects(dataset: Dataset) -> Scores:
    """Return each class's number of objects, in the layout of an evaluation's scores."""
    counts = Counter(label for objects in get_column(dataset, "objects") for label in objects["category"])
    names = hqp.class_names(dataset)
    return {"per_class": {name: {"objects": counts[label]} for label, name in enumerate(names)}}


def _exists_for_main_process(path: Path) -> bool:
    """Return the same answer in all processes, which must take the same branch. It also synchronizes them."""
    return broadcast_object_list([path.exists()])[0]


@torch.no_grad()
def _measure_loss_and_ap(model: Any, processor: hqp.CascadeHqpImageProcessor, dataset: Dataset) -> Scores:
    """Return the mean loss of an image, without augmentation or denoising, and the AP from the same pass."""
    names = list(model.config.id2label.values())
    dataset = reindex_classes(dataset, names)
    collate_rows = hqp.DetectionCollator(processor)
    compute_metrics = hqp.DetectionMetrics(processor, names)
    model.eval()
    total_loss = 0.0
    scores: dict[str, float] = {}
    for index, row in enumerate(dataset):
        inputs = send_to_device(collate_rows([row]), model.device)
        outputs = model(**inputs)
        total_loss += outputs.loss.item()
        predictions = (outputs.logits, outputs.pred_boxes, outputs.query_mask)
        is_last = index == len(dataset) - 1
        scores = compute_metrics(EvalPrediction(predictions, inputs["labels"]), compute_result=is_last)
    return scores | {"loss": total_loss / len(dataset)}
