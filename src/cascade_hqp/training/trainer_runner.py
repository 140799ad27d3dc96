"""One resumable run of `Trainer`, for any model and any examples."""

import json
import math
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState, TrainingArguments

from cascade_hqp.core.devices import get_fastest_dtype, get_process_state
from cascade_hqp.processing.padding import pad_examples
from cascade_hqp.training.checkpoint import TrainingHistory
from cascade_hqp.training.pipeline import TrainingState
from cascade_hqp.training.settings import Schedule
from cascade_hqp.training.trainer import CascadeHqpTrainer

_MAX_SAVE_COUNT = 12
_MIN_STEPS_BETWEEN_SAVES = 100
_MAX_LOADER_WORKERS = 8
_MIN_FREE_BYTES = 2**26


def run_trainer(
    state: TrainingState,
    run_name: str,
    model: torch.nn.Module,
    examples: Any,
    schedule: Schedule,
    *,
    has_unused_parameters: bool = False,
    uses_workers: bool = True,
    **trainer_options: Any,
) -> TrainingHistory:
    """Train `model` in place, from the last complete save of `run_name` if any, and return Trainer's log.

    Args:
        examples: A PyTorch dataset whose items `pad_examples` joins into the model's inputs.
        has_unused_parameters: Whether some trainable parameters get no gradient, which DDP must be told.
        uses_workers: False if loading an example needs the GPU, which a forked loader worker can't use.
        trainer_options: Further arguments of `CascadeHqpTrainer`.
    """
    output_directory = state.work_directory / run_name
    validates = "eval_dataset" in trainer_options
    arguments = TrainingArguments(
        output_dir=str(output_directory),
        ddp_find_unused_parameters=has_unused_parameters,
        report_to=list(state.settings.report_to),
        seed=state.settings.seed,
        remove_unused_columns=False,
        disable_tqdm=False,
        **_get_schedule_arguments(schedule, len(examples), validates=validates),
        **_get_device_arguments(next(model.parameters()).device, uses_workers),
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # Several GPUs go through Accelerate, not DataParallel.
    trainer = CascadeHqpTrainer(
        model=model,
        args=arguments,
        train_dataset=examples,
        data_collator=pad_examples,
        backbone_rate_factor=schedule.backbone_rate_factor,
        backbone_input_factor=schedule.backbone_input_factor,
        **trainer_options,
    )
    trainer.add_callback(_ProgressForwarder(state))
    with get_process_state().main_process_first():
        last_save = _find_last_complete_save(output_directory)
    try:
        trainer.train(resume_from_checkpoint=last_save)
    except RuntimeError as error:
        # `torch.save` reports a file that it can't write only as an internal error.
        is_disk_full = shutil.disk_usage(state.work_directory).free <= _MIN_FREE_BYTES
        if not is_disk_full and "inline_container" not in str(error):
            raise
        raise OSError(
            "The disk is full, or limits a file's size. Make room and repeat the command."
        ) from error
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()
    return trainer.state.log_history


def count_loader_workers() -> int:
    """Divide the CPU cores among this machine's processes.

    `torch.get_num_threads()` is no measure of them, because `accelerate launch` sets `OMP_NUM_THREADS=1`.
    """
    core_count = len(os.sched_getaffinity(0))
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(max(core_count // process_count, 1), _MAX_LOADER_WORKERS)


class _ProgressForwarder(TrainerCallback):
    def __init__(self, training_state: TrainingState) -> None:
        self.training_state = training_state

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.training_state.report_progress(state.global_step, state.max_steps)


def _get_schedule_arguments(schedule: Schedule, example_count: int, *, validates: bool) -> dict[str, Any]:
    process_count = get_process_state().num_processes
    process_batch_size = math.ceil(schedule.batch_size / process_count)
    accumulation_steps = math.ceil(
        process_batch_size / (schedule.max_device_batch_size or process_batch_size)
    )
    device_batch_size = math.ceil(process_batch_size / accumulation_steps)
    batch_count = math.ceil(example_count / (device_batch_size * process_count))
    steps_per_epoch = math.ceil(batch_count / accumulation_steps)
    step_count = steps_per_epoch * schedule.epochs
    save_interval = steps_per_epoch * math.ceil(schedule.epochs / _MAX_SAVE_COUNT)
    if not schedule.shuffle:  # One long pass, which must be resumable before its end.
        save_interval = _MIN_STEPS_BETWEEN_SAVES
    elif not validates:
        save_interval *= math.ceil(_MIN_STEPS_BETWEEN_SAVES / save_interval)
    return {
        "num_train_epochs": schedule.epochs,
        "train_sampling_strategy": "random" if schedule.shuffle else "sequential",
        "per_device_train_batch_size": device_batch_size,
        "per_device_eval_batch_size": device_batch_size,
        "gradient_accumulation_steps": accumulation_steps,
        "learning_rate": schedule.learning_rate,
        "weight_decay": schedule.weight_decay,
        "max_grad_norm": schedule.max_gradient_norm,
        "lr_scheduler_type": "warmup_stable_decay",
        "warmup_steps": int(step_count * schedule.warmup_share),
        "lr_scheduler_kwargs": {
            "num_decay_steps": int(step_count * schedule.decay_share),
            "decay_type": "linear",
        },
        "eval_strategy": "steps" if validates else "no",
        "eval_steps": save_interval,
        "batch_eval_metrics": True,
        "metric_for_best_model": "ap" if validates else None,
        "load_best_model_at_end": validates,
        "save_strategy": "steps",
        "save_steps": save_interval,
        "save_total_limit": 2,
        "restore_callback_states_from_checkpoint": True,
        "logging_steps": min(steps_per_epoch, 50),
    }


def _get_device_arguments(device: torch.device, uses_workers: bool) -> dict[str, Any]:
    is_cpu = device.type == "cpu"
    if is_cpu:
        uses_bfloat16 = get_fastest_dtype(device) == torch.bfloat16
    else:
        uses_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    # Workers that aren't forked would import the package again in each epoch, and rerun the user's script.
    forks_workers = uses_workers and not is_cpu and sys.platform == "linux"
    return {
        "use_cpu": is_cpu,
        "bf16": uses_bfloat16,
        "dataloader_num_workers": count_loader_workers() if forks_workers else 0,
        "dataloader_multiprocessing_context": "fork" if forks_workers else None,
        "dataloader_pin_memory": device.type == "cuda",
    }


def _find_last_complete_save(output_directory: Path) -> str | None:
    """Delete the saves whose state file, which Trainer writes last, is missing or truncated. Return the newest."""
    saves = output_directory.glob("checkpoint-*")
    for save in sorted(saves, key=lambda path: int(path.name.removeprefix("checkpoint-")), reverse=True):
        try:
            json.loads((save / "trainer_state.json").read_bytes())
            return str(save)
        except (OSError, ValueError):
            shutil.rmtree(save, ignore_errors=True)
    return None
