"""The paper's pipeline: classes, then prompts, then images, then boxes (section 3.3)."""

import functools
import sys
from collections import Counter
from dataclasses import asdict
from itertools import batched
from pathlib import Path

import torch
from datasets import ClassLabel, Features, List, Value

from cascade_hqp.core.defaults import DEFAULT_BATCH_SIZE
from cascade_hqp.core.devices import Device, resolve_device
from cascade_hqp.core.errors import InputError
from cascade_hqp.data.rows import Row, create_image_cells, has_labels
from cascade_hqp.data.schema import create_detection_features
from cascade_hqp.io.cards import format_credits_table
from cascade_hqp.io.outputs import OutputDirectory
from cascade_hqp.labeling.pseudo_labels import Annotator
from cascade_hqp.synthesis.diffusion import ImageGenerator, require_image_model
from cascade_hqp.synthesis.memory import Offload
from cascade_hqp.synthesis.prompts import (
    PromptGenerator,
    format_basic_prompt,
    load_chat_tokenizer,
    sample_classes,
)
from cascade_hqp.synthesis.recipe import Recipe
from cascade_hqp.synthesis.run import (
    SYNTHESIZE,
    RowTransform,
    SynthesisConfig,
    SynthesisStage,
    resolve_batch_size,
    run_synthesis,
)
from cascade_hqp.synthesis.summary import SynthesisSummary

_PROMPT_BATCH_MULTIPLIER = 4  # A prompt needs far less memory than an image.
_SHARD_SIZE = 64
_JPEG_QUALITY = 95


def generate_dataset(
    recipe: Recipe,
    out: str | Path,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    device: Device | None = None,
    offload: Offload = "auto",
) -> SynthesisSummary | None:
    """Generate the dataset that `recipe` describes in the directory `out`, or resume doing so.

    Args:
        device: By default a GPU, and it is an error if there is none.
        offload: The CPU offload mode of the language and image models. `auto` selects it from the free GPU memory.

    Returns:
        The summary, or `None` in a process that finished before the others.
    """
    resolved_device = _require_gpu(device)
    OutputDirectory(out, SYNTHESIZE).check_usable()
    # Validate every model now, since a later stage may start only after hours.
    require_image_model(recipe.image_model)
    if recipe.language_model:
        load_chat_tokenizer(recipe.language_model)
    annotator = _load_annotator(recipe, "cpu")

    def load_prompt_stage() -> RowTransform:
        prompt_generator = (
            PromptGenerator(recipe.language_model, resolved_device, offload)
            if recipe.language_model
            else None
        )
        return functools.partial(
            _write_prompts,
            prompt_generator,
            recipe,
            resolve_batch_size(resolved_device, _PROMPT_BATCH_MULTIPLIER * batch_size),
        )

    def load_image_stage() -> RowTransform:
        size = (recipe.width, recipe.height)
        generator = ImageGenerator(
            recipe.image_model,
            resolved_device,
            size=size,
            steps=recipe.steps,
            guidance=recipe.guidance,
            offload=offload,
        )
        return functools.partial(_generate_images, generator, resolve_batch_size(resolved_device, batch_size))

    def load_annotation_stage() -> RowTransform:
        return functools.partial(
            _annotate_rows,
            _load_annotator(recipe, resolved_device),
            resolve_batch_size(resolved_device, batch_size),
        )

    names = list(recipe.classes)
    extra_features = {
        "prompt": Value("string"),
        "prompt_classes": List(ClassLabel(names=names)),
        "seed": Value("int64"),
    }
    settings = {**asdict(recipe), **annotator.settings, "classes": list(recipe.classes.items())}
    config = SynthesisConfig(
        command=SYNTHESIZE,
        count=recipe.count,
        seed=recipe.seed,
        shard_size=_SHARD_SIZE,
        stages=[
            SynthesisStage("prompts", load_prompt_stage),
            SynthesisStage("images", load_image_stage),
            SynthesisStage("boxes", load_annotation_stage),
        ],
        selector=annotator.selector,
        final_transform=_reject_unlabelled,
        features=Features({**create_detection_features(names, with_scores=True), **extra_features}),
        settings={key: value for key, value in settings.items() if key not in ("title", "description")},
        title=recipe.title,
        description=_describe_dataset(recipe, annotator),
    )
    del annotator  # The image model needs the memory.
    return run_synthesis(config, Path(out))


def _require_gpu(device: Device | None) -> torch.device:
    resolved = resolve_device(device)
    if device is None and resolved.type == "cpu":
        raise InputError(
            f"Generating images needs a GPU, and {_explain_missing_gpu()}. Without one, use "
            "`synthesize --objects` or `label`. To run small models on the CPU anyway, pass --device cpu."
        )
    return resolved


def _explain_missing_gpu() -> str:
    if sys.platform == "darwin" or torch.backends.cuda.is_built():
        return "none was found"
    return (
        f"PyTorch {torch.__version__} was built without CUDA, as PyPI's Windows build is. "
        "For an NVIDIA card, install a CUDA build from https://pytorch.org/get-started/locally/"
    )


def _load_annotator(recipe: Recipe, device: Device) -> Annotator:
    return Annotator(
        recipe.annotator, recipe.classes, threshold=recipe.threshold, verifier=recipe.verifier, device=device
    )


def _write_prompts(
    prompt_generator: PromptGenerator | None,
    recipe: Recipe,
    batch_size: int,
    rows: list[Row],
    events: Counter[str],
) -> list[Row]:
    phrases = list(recipe.classes.values())
    weights = [recipe.weights.get(name, 1.0) for name in recipe.classes]
    for batch in batched(rows, batch_size):
        seeds = [row["seed"] for row in batch]
        sampled = [sample_classes(weights, seed) for seed in seeds]
        scenes = [[phrases[label] for label in labels] for labels in sampled]
        enriched = prompt_generator(scenes, seeds) if prompt_generator else map(format_basic_prompt, scenes)
        for row, labels, scene, prompt in zip(batch, sampled, scenes, enriched, strict=True):
            events["Prompts that lost a class, replaced by the template"] += prompt is None
            row |= {"prompt": prompt or format_basic_prompt(scene), "prompt_classes": labels}
    return rows


def _generate_images(
    generator: ImageGenerator, batch_size: int, rows: list[Row], events: Counter[str]
) -> list[Row]:
    kept_rows = []
    for batch in batched(rows, batch_size):
        images = generator([row["prompt"] for row in batch], [row["seed"] for row in batch])
        for row, image in zip(batch, images, strict=True):
            if image is None:
                events["Rejected as black or not finite"] += 1
            else:
                kept_rows.append({**row, **create_image_cells(image, row["image_id"], _JPEG_QUALITY)})
    return kept_rows


def _annotate_rows(annotator: Annotator, batch_size: int, rows: list[Row], _: Counter[str]) -> list[Row]:
    # Prompts of one length can share a pass through Grounding DINO.
    for batch in batched(sorted(rows, key=lambda row: len(row["prompt_classes"])), batch_size):
        images = [annotator.detector.load_input(row["image"]) for row in batch]
        candidates = annotator(images, [row["prompt_classes"] for row in batch])
        for row, image_candidates in zip(batch, candidates, strict=True):
            row["candidates"] = image_candidates.to_cell()
    return rows


def _reject_unlabelled(rows: list[Row], events: Counter[str]) -> list[Row]:
    kept_rows = list(filter(has_labels, rows))
    events["Rejected with no box"] += len(rows) - len(kept_rows)
    return kept_rows


def _describe_dataset(recipe: Recipe, annotator: Annotator) -> str:
    models = {"Prompts": recipe.language_model, "Images": recipe.image_model, **annotator.models}
    provenance = (
        "The images and the labels are model-made, and nobody has checked them. Each image was generated "
        "from its `prompt` and `seed`. The annotator was asked only for its `prompt_classes`. "
        f"{annotator.describe_selection()} The run's seed was {recipe.seed}. "
        "The models' licences may limit what their output is used for."
    )
    table = format_credits_table({role: model for role, model in models.items() if model})
    return "\n\n".join(filter(None, [recipe.description, provenance, table]))
