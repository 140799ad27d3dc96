"""What the models' `from_pretrained` needs to give a checkpoint other classes."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def select_hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that locate a checkpoint's files."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def read_stored_class_names(checkpoint: Any, options: Mapping[str, Any]) -> list[str] | None:
    """Return the class names in a checkpoint's `config.json`, whatever `id2label` the caller passed."""
    if checkpoint is None:
        return None
    stored_config, _ = PreTrainedConfig.get_config_dict(checkpoint, **select_hub_options(options))
    id2label = stored_config.get("id2label")
    return [id2label[str(label)] for label in range(len(id2label))] if id2label else None


def get_class_names(config: PreTrainedConfig) -> list[str]:
    return [config.id2label[label] for label in range(config.num_labels)]


def find_source_labels(names: list[str], stored_names: list[str]) -> list[int | None]:
    """Return the index of each of `names` in `stored_names`, or None for a new class."""
    stored_labels = {name: label for label, name in enumerate(stored_names)}
    return [stored_labels.get(name) for name in names]
