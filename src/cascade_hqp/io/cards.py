"""Reading and formatting shared by model cards and dataset cards."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData, RepoCard

from cascade_hqp.core.errors import InputError

CARD_NAME = "README.md"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def read_card(directory: Path) -> RepoCard:
    try:
        return RepoCard((directory / CARD_NAME).read_bytes().decode("utf-8-sig"))
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(
            f"{directory / CARD_NAME} is not UTF-8 text with valid YAML between its two `---`: {error}\nCorrect it."
        ) from error


def list_declared_shards(directory: Path) -> dict[tuple[str, str], list[Path]]:
    """Return the Parquet files that a dataset's card names, by config and split. They may not exist."""

    listed: dict[tuple[str, str], list[Path]] = {}
    configs = read_card(directory).data.get("configs") if (directory / CARD_NAME).is_file() else None
    for config in _to_list(configs):
        if not isinstance(config, dict):
            continue
        for files in _to_list(config.get("data_files")):
            entry = files if isinstance(files, dict) else {"split": "train", "path": files}
            key = str(config.get("config_name", "default")), str(entry.get("split"))
            for name in _to_list(entry.get("path")):
                pattern = Path(str(config.get("data_dir", "")), re.sub(r"\*\*$", "**/*", str(name)))
                listed.setdefault(key, []).extend(_expand_shard_pattern(directory, pattern))
    return listed


def _to_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _expand_shard_pattern(directory: Path, pattern: Path) -> list[Path]:
    if pattern.anchor or ".." in pattern.parts:
        raise InputError(f"{directory / CARD_NAME} lists {pattern}, outside the dataset. Correct it.")
    has_wildcards = set("*?[") & set(str(pattern))
    paths = sorted(directory.glob(str(pattern))) if has_wildcards else [directory / pattern]
    return [path for path in paths if path.suffix == ".parquet" and not path.name.startswith(".")]


def create_model_card_data() -> ModelCardData:
    """Return the card metadata that identifies a checkpoint as an object detector."""
    return ModelCardData(library_name="transformers", pipeline_tag="object-detection", tags=["cascade-hqp"])


def is_local_model(model: str) -> bool:
    """Return whether a model's name is a path, of this machine or another, and not a name on the Hub."""
    return not _HUB_NAME.fullmatch(model) or model.endswith((".pth", ".pt")) or Path(model).exists()


def format_public_model_name(model: str | None) -> str:
    """Return a model's name as Markdown, without the paths of the user's machine."""
    return "a local checkpoint" if model is None or is_local_model(model) else escape_markdown(model)


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown renders no links, tags or table cells from it."""
    return re.sub(r"[^\w .,;'-]|_", lambda match: f"&#{ord(match[0])};", text)


def format_credits_table(models: Mapping[str, str]) -> str:
    """Return a Markdown table of the model in each role, with the licence that its own card states."""
    lines = ["| Role | Model | Licence |", "|---|---|---|"]
    for role, model in models.items():
        if is_local_model(model):  # Its full path would disclose the user name.
            name, license_name = (
                escape_markdown(Path(model).resolve().name),
                _read_license(Path(model, CARD_NAME)),
            )
        else:
            name, license_name = f"[{model}](https://huggingface.co/{model})", _read_license(model)
        lines.append(f"| {role} | {name} | {escape_markdown(license_name)} |")
    return "\n".join(lines)


def _read_license(card: str | Path) -> str:
    try:
        data = ModelCard.load(card, ignore_metadata_errors=True).data
    except (OSError, ValueError):
        return "unknown; its card could not be read"
    return str(data.get("license_name") or data.get("license") or "not stated on its card")
