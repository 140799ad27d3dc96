"""The settings of a generated dataset, and their YAML form."""

from collections.abc import Mapping
from dataclasses import field, fields
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field, PositiveFloat

from cascade_hqp.core.errors import InputError
from cascade_hqp.core.phrases import parse_class_phrases
from cascade_hqp.core.validation import validated_dataclass
from cascade_hqp.labeling.verifier import DEFAULT_VERIFIER

_MAX_BYTES = 1_000_000


def _parse_classes(classes: Any) -> dict[str, str]:
    try:
        return parse_class_phrases(classes)
    except (AttributeError, TypeError) as error:
        raise InputError("`classes` must be a list of `name` or `name=phrase`.") from error


@validated_dataclass
class Recipe:
    """The settings that determine a generated dataset.

    Attributes:
        classes: Each class's natural phrase by name; an empty phrase means the name itself.
        weights: Sampling weights by class name. The default is 1.
        count: How many images to generate. Those rejected are not replaced.
        language_model: The chat model that enriches prompts. `None` keeps the basic template.
        verifier: The SigLIP model that checks the class of each box, or `None`.
        steps: Denoising steps. This and `guidance` default to what suits the model.
        threshold: The minimum score of a label. By default it is calibrated per class on the images.
        description: Markdown that opens the card.
    """

    classes: Annotated[Mapping[str, str], BeforeValidator(_parse_classes)]
    weights: Mapping[str, PositiveFloat] = field(default_factory=dict)
    count: int = 1000
    seed: int = 0
    language_model: str | None = "meta-llama/Meta-Llama-3-8B-Instruct"
    image_model: str = "black-forest-labs/FLUX.1-schnell"
    annotator: str = "IDEA-Research/grounding-dino-base"
    verifier: str | None = DEFAULT_VERIFIER
    width: Annotated[int, Field(ge=16, le=4096)] = 1024
    height: Annotated[int, Field(ge=16, le=4096)] = 768
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    guidance: Annotated[float, Field(ge=0, le=100)] | None = None
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    title: str = "Generated images"
    description: str = ""

    def __post_init__(self) -> None:
        for setting_name in ("language_model", "verifier"):
            if str(getattr(self, setting_name)).lower() in ("none", "null", "~", ""):
                object.__setattr__(self, setting_name, None)
        for name in self.weights:
            if name not in self.classes:
                raise InputError(f"'{name}' has a weight but is not among the classes. Check its spelling.")


@validated_dataclass
class _Tier:
    weight: PositiveFloat
    classes: Annotated[Mapping[str, str], BeforeValidator(_parse_classes)]


def read_recipe(source: str | Path) -> Recipe:
    """Read a YAML recipe, or the `recipe.yaml` in a directory."""
    path = Path(source, "recipe.yaml") if Path(source).is_dir() else Path(source)
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is not a recipe. Give a YAML file of under 1 MB, or use --classes a,b.")
    try:
        # BaseLoader keeps scalars as strings. Otherwise the class `no` would become False, and `007` would be 7.
        document = yaml.load(path.read_bytes(), yaml.BaseLoader)
        if not isinstance(document, dict) or "classes" not in document:
            raise InputError("A recipe needs at least `classes: [cat, dog]`.")
        return _parse_recipe(document, path.parent)
    except (yaml.YAMLError, InputError, UnicodeError) as error:
        raise InputError(f"{path}: {error}") from error


def _parse_recipe(document: dict[str, Any], directory: Path) -> Recipe:
    yaml_keys = {"weights": "tiers", "description": "card"}
    keys = [yaml_keys.get(setting.name, setting.name) for setting in fields(Recipe)]
    for key in document:
        if key not in keys:
            raise InputError(f"Unknown setting `{key}`. The settings are: {', '.join(keys)}.")
    weights = _parse_tier_weights(document.pop("tiers", {}))
    description = _read_card_text(directory, str(document.pop("card"))) if "card" in document else ""
    return Recipe(**document, weights=weights, description=description)


def _parse_tier_weights(tiers: Any) -> dict[str, float]:
    if not isinstance(tiers, dict) or not all(isinstance(tier, dict) for tier in tiers.values()):
        raise InputError("`tiers` must be named tiers, each with a `weight` and a list of `classes`.")
    weights = {}
    for tier in (_Tier(**values) for values in tiers.values()):
        for name in tier.classes:
            if name in weights:
                raise InputError(f"'{name}' is in two tiers. Keep it in one.")
            weights[name] = tier.weight
    return weights


def _read_card_text(directory: Path, name: str) -> str:
    # The card is published, so an untrusted recipe must not be able to include other files.
    if Path(name).name != name or not name.endswith(".md") or not (directory / name).is_file():
        raise InputError("`card` must be a Markdown file in the recipe's directory.")
    text = (directory / name).read_text("utf-8-sig")
    if text.startswith("# "):  # The heading is replaced by the recipe's `title`.
        text = text.partition("\n")[2]
    return text.strip()
