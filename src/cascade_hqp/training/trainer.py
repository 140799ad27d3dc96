"""`Trainer` with a backbone learning rate, logged loss terms and short progress lines."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import ProgressCallback, Trainer, TrainerCallback, TrainerState

from cascade_hqp.training.dataset import TrainingDataset


class CascadeHqpTrainer(Trainer):
    """Takes `Trainer`'s arguments. A backbone that isn't frozen learns at `backbone_rate_factor` of the rate.

    Its first layers learn at `backbone_input_factor` of that, and the factor rises geometrically to 1 at its last.
    With `prints_scores=False`, the progress lines leave out the validation AP.
    """

    def __init__(
        self,
        *args: Any,
        backbone_rate_factor: float = 0.1,
        backbone_input_factor: float = 1.0,
        prints_scores: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.backbone_rate_factor = backbone_rate_factor
        self.backbone_input_factor = backbone_input_factor
        self._loss_terms: dict[str, list[Tensor]] = defaultdict(list)
        if isinstance(self.train_dataset, TrainingDataset):
            self.add_callback(_EpochSetter(self.train_dataset))
        if self.pop_callback(ProgressCallback):
            self.add_callback(_CompactProgressCallback(prints_scores=prints_scores))

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if getattr(self, "optimizer", None) is None:
            decayed_names = set(self.get_decay_parameter_names(self.model))
            depths = compute_relative_depths(
                name for name, _ in self.model.named_parameters() if ".backbone." in name
            )
            factors = {
                name: self.backbone_rate_factor * self.backbone_input_factor ** (1 - depth)
                for name, depth in depths.items()
            }
            parameters_by_group = defaultdict(list)
            for name, parameter in self.model.named_parameters():
                if parameter.requires_grad:
                    parameters_by_group[factors.get(name, 1), name in decayed_names].append(parameter)
            parameter_groups = [
                {
                    "params": parameters,
                    "lr": self.args.learning_rate * factor,
                    "weight_decay": self.args.weight_decay * has_decay,
                }
                for (factor, has_decay), parameters in sorted(
                    parameters_by_group.items(), key=lambda group: (-group[0][0], group[0][1])
                )
            ]
            optimizer_class, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
            self.optimizer = optimizer_class(parameter_groups, **options)
        return self.optimizer

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        if model.training:
            for name, term in outputs["loss_dict"].items():
                self._loss_terms[name].append(term.detach().mean())
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            for name, terms in self._loss_terms.items():
                logs[name] = self.accelerator.reduce(torch.stack(terms).mean(), "mean").item()
            self._loss_terms.clear()
        super().log(logs, *args, **kwargs)


def compute_relative_depths(names: Iterable[str]) -> dict[str, float]:
    """Return the depth of each of a backbone's parameter `names`: 0 for its embeddings, and 1 for its last layer."""
    numbers = {name: re.search(r"\.(\d+)\.", name) for name in names}
    layers = {name: int(match[1]) + 1 for name, match in numbers.items() if match}
    layer_count = max(layers.values(), default=1)
    return {name: layers.get(name, 0 if "embed" in name else layer_count) / layer_count for name in numbers}


class _EpochSetter(TrainerCallback):
    """Sets `examples.epoch`, which selects the augmented views."""

    def __init__(self, examples: TrainingDataset) -> None:
        self.examples = examples

    def on_epoch_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.examples.epoch = int((state.epoch or 0) + 1e-6)


class _CompactProgressCallback(ProgressCallback):
    def __init__(self, *, prints_scores: bool) -> None:
        super().__init__()
        self.prints_scores = prints_scores

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self.training_bar is None or not state.is_world_process_zero:
            return
        if "loss" in logs:
            self.training_bar.set_postfix(loss=f"{logs['loss']:.2f}")
        if self.prints_scores and "eval_ap50" in logs:
            self.training_bar.write(
                f"Epoch {state.epoch:.0f}: validation AP50 {logs['eval_ap50']:.1%}, AP {logs['eval_ap']:.1%}"
            )
