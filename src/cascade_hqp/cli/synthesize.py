"""`cascade-hqp synthesize`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from cascade_hqp.cli.options import DeviceOption
from cascade_hqp.cli.terminal import print_message, print_table

if TYPE_CHECKING:
    from cascade_hqp.synthesis.summary import SynthesisSummary

OutputDirectoryOption = Annotated[
    Path, typer.Option(help="The dataset directory. Repeat the command to resume it.")
]


def synthesize(
    out: OutputDirectoryOption,
    recipe: Annotated[
        Path | None, typer.Argument(help="A recipe file, or a directory with recipe.yaml.")
    ] = None,
    classes: Annotated[str | None, typer.Option(help="Generate these: cat,dog,tv=television.")] = None,
    objects: Annotated[
        Path | None, typer.Option(help="Paste these: one subdirectory or file per class.")
    ] = None,
    count: Annotated[int | None, typer.Option(min=1, help="Images. Default: the recipe's, or 1000.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Default: the recipe's, or 0.")] = None,
    device: DeviceOption = None,
    language_model: Annotated[
        str | None, typer.Option(help="Generating: a chat model, or none. The default is gated.")
    ] = None,
    image_model: Annotated[
        str | None, typer.Option(help="Generating: a diffusers model. The default is gated.")
    ] = None,
    annotator: Annotated[str | None, typer.Option(help="Generating: the detector that draws boxes.")] = None,
    threshold: Annotated[
        float | None, typer.Option(help="Generating: one minimum score for all boxes.")
    ] = None,
    verifier: Annotated[str | None, typer.Option(help="Generating: a SigLIP model, or none.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Generating: images in a GPU batch.")] = None,
    offload: Annotated[
        Literal["auto", "none", "model", "sequential"] | None,
        typer.Option(help="Generating: the CPU offload mode of the large models."),
    ] = None,
    backgrounds: Annotated[Path | None, typer.Option(help="Pasting: images without the objects.")] = None,
    size: Annotated[int | None, typer.Option(help="Pasting: a scene's longest side in pixels.")] = None,
    min_scale: Annotated[
        float | None, typer.Option(help="Pasting: minimum object size, as a fraction of the scene.")
    ] = None,
    max_scale: Annotated[
        float | None, typer.Option(help="Pasting: maximum object size, as a fraction of the scene.")
    ] = None,
    max_objects: Annotated[int | None, typer.Option(help="Pasting: maximum objects per scene.")] = None,
    max_rotation: Annotated[float | None, typer.Option(help="Pasting: maximum rotation in degrees.")] = None,
    mirror: Annotated[bool, typer.Option("--mirror", help="Pasting: flip objects too.")] = False,
    sam_model: Annotated[
        str | None, typer.Option(help="Pasting: the SAM that segments opaque images.")
    ] = None,
) -> None:
    """Make a labelled dataset from class names, a recipe, or a few images of each object."""
    if sum(source is not None for source in (recipe, classes, objects)) != 1:
        raise typer.BadParameter("Give exactly one of RECIPE, --classes and --objects.")
    recipe_options = drop_unset_options(
        language_model=language_model,
        image_model=image_model,
        annotator=annotator,
        threshold=threshold,
        verifier=verifier,
    )
    runtime_options = drop_unset_options(batch_size=batch_size, offload=offload)
    source_options = drop_unset_options(backgrounds=backgrounds, sam_model=sam_model)
    scene_options = drop_unset_options(
        size=size,
        min_scale=min_scale,
        max_scale=max_scale,
        max_objects=max_objects,
        max_rotation=max_rotation,
        mirror=mirror or None,
    )
    inapplicable_names = [*recipe_options, *runtime_options] if objects else [*source_options, *scene_options]
    if inapplicable_names:
        relation = "does not go with" if objects else "needs"
        raise typer.BadParameter(f"--{inapplicable_names[0].replace('_', '-')} {relation} --objects.")
    common_options = drop_unset_options(count=count, seed=seed)

    if objects:
        from cascade_hqp.synthesis.paste.dataset import paste_objects
        from cascade_hqp.synthesis.paste.scenes import SceneSettings

        summary = paste_objects(
            objects,
            out,
            settings=SceneSettings(**scene_options),
            device=device,
            **source_options,
            **common_options,
        )
    else:
        from cascade_hqp.core.phrases import parse_class_phrases
        from cascade_hqp.synthesis.generate import generate_dataset
        from cascade_hqp.synthesis.recipe import Recipe, read_recipe

        base_recipe = read_recipe(recipe) if recipe else Recipe(parse_class_phrases(classes or ""))
        summary = generate_dataset(
            replace(base_recipe, **recipe_options, **common_options), out, device=device, **runtime_options
        )
    print_summary(summary)


def print_summary(summary: "SynthesisSummary | None") -> None:
    """Print `summary`, which is None if another process will finalize the dataset."""
    if summary:
        for line in str(summary).split("\n"):
            print_message(line)
        header, *rows = summary.to_table()
        print_table(header, rows)


def drop_unset_options(**options: Any) -> dict[str, Any]:
    """Drop the options that are None, so that defaults are defined only in the library."""
    return {name: value for name, value in options.items() if value is not None}
