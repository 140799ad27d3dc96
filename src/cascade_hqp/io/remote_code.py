"""Lets `trust_remote_code=True` load a checkpoint without an `import cascade_hqp`.

A checkpoint holds no copy of our code, only a one-line module that imports the installed package.
"""

import os
from pathlib import Path

_MODULE_NAME = "modeling_cascade_hqp"
_CLASS_NAMES = (
    "CascadeHqpConfig",
    "CascadeHqpForObjectDetection",
    "CascadeHqpImageProcessor",
    "CascadeHqpModel",
    "CascadeHqpNanoConfig",
    "CascadeHqpNanoForObjectDetection",
)


class InstalledCodeMixin:
    """Keeps Transformers from copying the package's source into checkpoints."""

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing: `build_auto_map` and `write_import_module` replace the copy."""


def build_auto_map(**class_names: str) -> dict[str, str]:
    """Return a checkpoint's `auto_map`, given the name of our class for each Auto class."""
    return {auto_class: f"{_MODULE_NAME}.{name}" for auto_class, name in class_names.items()}


def write_import_module(directory: str | os.PathLike[str]) -> None:
    source = f"from cascade_hqp import {', '.join(_CLASS_NAMES)}\n"
    Path(directory, f"{_MODULE_NAME}.py").write_text(source, encoding="utf-8")
