"""`--dry-run`: a plan's steps, downloads, disk space and GPU time. This module must not import torch."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from scripts.paper.markdown import format_markdown_list, format_markdown_table
from scripts.paper.plan import Plan
from scripts.paper.schema import Run
from scripts.paper.settings import BACKBONES, DEFAULT_SAM, PAPER_SAM
from scripts.paper.sources import Source

_MODEL_GB = {
    "meta-llama/Meta-Llama-3-8B-Instruct": 16.1,
    "black-forest-labs/FLUX.1-schnell": 33.7,
    "IDEA-Research/grounding-dino-base": 0.9,
    PAPER_SAM: 2.6,
    DEFAULT_SAM: 0.4,
    BACKBONES["paper"]: 0.1,
    BACKBONES["small"]: 0.1,
}
_GATED_MODELS = {"meta-llama/Meta-Llama-3-8B-Instruct", "black-forest-labs/FLUX.1-schnell"}

_GENERATION_SECONDS = 2.0
_SAM_ENCODER_SECONDS = 0.2
_SAM_PROMPT_SECONDS = 0.00015
_TRAINING_SECONDS = 0.05
_INFERENCE_SECONDS = 0.03
_PAPER_POINTS_PER_SIDE = 64
_VALIDATION_IMAGE_COUNT = 12 * 1000  # `train_detector` validates at most 12 times, on at most 1,000 images.

_GENERATED_IMAGE_GB = 0.0003
_CHECKPOINT_GB = 1.9
_REDUCED_CHECKPOINT_GB = 0.3
_RESUME_STATE_FACTOR = 9  # Up to three saves at once, each with the weights and AdamW's two moments.

_GPU_ASSUMPTIONS = (
    "The times are for one H100, and for the paper's model, image size and SAM whatever the options. "
    "They are assumed, not measured, and may be wrong by a factor of 3.",
    f"Generation, {_GENERATION_SECONDS} s an image: FLUX.1-schnell's 4 steps are about 200 TFLOP, or 1 s at "
    "200 TFLOP/s. As much again is allowed for the prompt, image decoding and Grounding DINO.",
    f"SAM, {_SAM_ENCODER_SECONDS} s an image and {1000 * _SAM_PROMPT_SECONDS:.2f} ms a prompt: ViT-H's encoder is "
    "about 6 TFLOP and a prompt about 4 GFLOP, at 30 TFLOP/s in float32.",
    f"Training, {_TRAINING_SECONDS} s an image: forward and backward are about 1 TFLOP at 800 x 1,067 px with "
    f"200 queries, half of it in the neck, at 20 TFLOP/s. Scoring, {_INFERENCE_SECONDS} s an image.",
)
_DISK_ASSUMPTION = (
    f"Disk: approximate published sizes of the downloads, {1000 * _GENERATED_IMAGE_GB:.1f} MB for a generated "
    f"image, and 4 bytes a weight. Saves for resuming take up to {_RESUME_STATE_FACTOR} times a checkpoint's size "
    "while it trains. Archives, and the caches of proposals and backbone features, are not counted."
)


@dataclass(frozen=True)
class Step:
    description: str
    gpu_seconds: float
    disk_gb: float = 0.0


def format_dry_run(plan: Plan) -> str:
    """Return the report of `--dry-run`. It counts every step, including those that an earlier command finished."""
    steps = list_steps(plan)
    models = _list_models(plan)
    datasets = {source.name: source for source in plan.sources if source.recipe is None}.values()
    disk_gb = sum(step.disk_gb for step in steps)
    disk_gb += sum(_MODEL_GB.get(name, 0) for name in models) + sum(source.download_gb for source in datasets)
    if plan.training_runs:
        disk_gb += _RESUME_STATE_FACTOR * _estimate_checkpoint_gb(plan)
    total = f"Total: about {disk_gb:,.0f} GB of disk, downloads included"
    if plan.is_small:
        step_list = format_markdown_list(step.description for step in steps)
        total += ". This scale needs no GPU."
    else:
        cells = [
            (step.description, f"{step.gpu_seconds / 3600:.1f}", f"{step.disk_gb:.1f}") for step in steps
        ]
        step_list = format_markdown_table(("Step", "GPU-hours", "GB"), cells)
        total += f", and {sum(step.gpu_seconds for step in steps) / 3600:,.0f} GPU-hours."
    assumptions = [
        *(() if plan.is_small else _GPU_ASSUMPTIONS),
        _DISK_ASSUMPTION,
        "Image counts are those of the paper's datasets, also for --train and --test.",
    ]
    sections = [f"# {plan.table.title}", plan.describe_deviations(), "## Steps", step_list, total]
    if skipped_names := [row.name for row in plan.table.rows if row.run is None]:
        sections.append(f"Not run, so shown with the paper's figures only: {'; '.join(skipped_names)}.")
    downloads = [*map(_describe_dataset, datasets), *map(_describe_model, models)]
    sections += ["## Downloads", format_markdown_list(downloads)]
    sections += ["## What the estimates rest on", format_markdown_list(assumptions)]
    return "\n\n".join(sections)


def list_steps(plan: Plan) -> list[Step]:
    steps = [_create_generation_step(plan, source) for source in plan.sources if source.recipe is not None]
    proposal_steps = [
        _create_proposal_step(plan, source, run.points_per_side)
        for run in plan.training_runs
        if run.uses_proposals
        for source in (*run.train, plan.table.test)
        if source is not None
    ]
    steps += dict.fromkeys(proposal_steps)
    steps += [_create_training_step(plan, run) for run in plan.training_runs]
    if plan.table.test is None:
        return [*steps, Step(f"Count the objects of {plan.table.train.name}", 0)]
    if any(row.measurement == "refined" for row in plan.runnable_rows):
        image_count = _count_images(plan, plan.table.test) * len(plan.seeds)
        seconds = image_count * (_INFERENCE_SECONDS + _SAM_ENCODER_SECONDS)
        steps.append(Step("Score again with SAM refinement", seconds))
    return steps


def _count_images(plan: Plan, source: Source) -> int:
    return min(source.image_count, plan.get_image_limit(source) or source.image_count)


def _create_generation_step(plan: Plan, source: Source) -> Step:
    directory = plan.output_directory / source.location
    description = f"Generate {source.name} in {directory}: {source.image_count:,} model-labelled images"
    return Step(
        description, source.image_count * _GENERATION_SECONDS, source.image_count * _GENERATED_IMAGE_GB
    )


def _create_proposal_step(plan: Plan, source: Source, points_per_side: int | None) -> Step:
    image_count = _count_images(plan, source)
    description = (
        f"Run SAM on {image_count:,} {'training' if source.splits else 'test'} images of {source.name}"
    )
    if points_per_side:
        description += f", with {points_per_side} x {points_per_side} points"
    prompt_count = (points_per_side or _PAPER_POINTS_PER_SIDE) ** 2
    return Step(description, image_count * (_SAM_ENCODER_SECONDS + prompt_count * _SAM_PROMPT_SECONDS))


def _create_training_step(plan: Plan, run: Run) -> Step:
    assert plan.table.test is not None
    image_count = sum(_count_images(plan, source) for source in run.train)
    scored_count = _count_images(plan, plan.table.test) + _VALIDATION_IMAGE_COUNT
    seconds = run.epochs * image_count * _TRAINING_SECONDS + scored_count * _INFERENCE_SECONDS

    description = f"Train and score {run.label}: {image_count:,} images, {run.epochs} epochs"
    seed_count = len(plan.seeds)
    if seed_count > 1:
        description += f", {seed_count} seeds"
    has_neck = run.model.get("region_content", True)
    checkpoint_gb = _estimate_checkpoint_gb(plan) if has_neck else _REDUCED_CHECKPOINT_GB
    return Step(description, seed_count * seconds, seed_count * checkpoint_gb)


def _estimate_checkpoint_gb(plan: Plan) -> float:
    return _REDUCED_CHECKPOINT_GB if plan.is_small else _CHECKPOINT_GB


def _list_models(plan: Plan) -> list[str]:
    names = []
    for source in plan.sources:
        if source.recipe is not None:
            recipe = yaml.safe_load(source.recipe.read_bytes())
            names += [recipe[key] for key in ("language_model", "image_model", "annotator")]
    if plan.training_runs:
        names.append(plan.settings.backbone_name)
    if any(run.uses_proposals for run in plan.training_runs):
        names.append(plan.settings.sam_name)
    return names


def _describe_model(name: str) -> str:
    description = f"{name}, {_MODEL_GB[name]} GB" if name in _MODEL_GB else f"{name}, of unknown size"
    if name in _GATED_MODELS:
        description += f". Gated: accept its terms at https://huggingface.co/{name}, and run `hf auth login`."
    return description


def _describe_dataset(source: Source) -> str:
    status = "exists" if Path(source.location).exists() else "is not on this disk"
    if not source.instructions:
        return f"{source.location} {status}."
    return f"{source.name}, {source.download_gb} GB. {source.location} {status}. {source.instructions}"
