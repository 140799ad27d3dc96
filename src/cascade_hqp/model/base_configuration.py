"""The settings and the saving behavior that the configurations of all our models share."""

import os
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from cascade_hqp.io.remote_code import InstalledCodeMixin, build_auto_map, write_import_module


@strict
class DetectorConfig(InstalledCodeMixin, PreTrainedConfig):
    """The base class of the configurations of models that take `CascadeHqpImageProcessor`'s inputs.

    Attributes:
        auto_model_classes: The name of our class for each Auto model class.
        category_ids: The id of each class in the training data.
        score_threshold: The score from which a detection is reported by default.
    """

    auto_model_classes: ClassVar[dict[str, str]] = {}

    category_ids: list[int] | None = None
    score_threshold: float | int = 0.3

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        self.auto_map = build_auto_map(AutoConfig=type(self).__name__, **self.auto_model_classes)
        self.label2id = {name: index for index, name in self.id2label.items()}
        if self.category_ids is not None and len(self.category_ids) != self.num_labels:
            self.category_ids = None  # They belong to the classes that this model had before.
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        write_import_module(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)
