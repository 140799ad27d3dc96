"""Make a checkpoint the package's `base` or `starter`. Rewrite its README.md to match.

python -m scripts.tools.pack_checkpoint CHECKPOINT starter
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from cascade_hqp.detector.pretrained import (
    BACKBONE_PREFIX,
    LAYERS_NAME,
    PACKED_DIRECTORY,
    STEP_SIZE_SUFFIX,
    unpack_checkpoint,
)
from cascade_hqp.io.provenance import TRAINING_IMAGES_NAME

# The step as a fraction of a weight's RMS change. The rounding error is 7% of that change, and the steps compress well.
RELATIVE_STEP_SIZE = 0.25


def pack_checkpoint(checkpoint: Path, output_directory: Path) -> None:
    output_directory.mkdir(exist_ok=True)
    weights = load_file(checkpoint / "model.safetensors")
    # The kernel head's weights mostly cancel, so they stay float32. Its centers were rounded to float16 before the fit.
    packed_weights = {
        name: values if "kernel_head" in name and not name.endswith("centres") else values.half()
        for name, values in weights.items()
        if not name.startswith(BACKBONE_PREFIX)
    }
    (output_directory / LAYERS_NAME).write_bytes(save(packed_weights))
    for name in ("config.json", "preprocessor_config.json", TRAINING_IMAGES_NAME):
        if (checkpoint / name).exists():
            shutil.copyfile(checkpoint / name, output_directory / name)

    with tempfile.TemporaryDirectory() as directory:
        unpack_checkpoint(output_directory, Path(directory))
        for name, pretrained in load_file(Path(directory, "model.safetensors")).items():
            if name.startswith(BACKBONE_PREFIX) and not torch.equal(weights[name], pretrained):
                packed_weights[name], packed_weights[name + STEP_SIZE_SUFFIX] = quantize_change(
                    weights[name] - pretrained
                )
    (output_directory / LAYERS_NAME).write_bytes(save(packed_weights))


def quantize_change(change: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 steps and their size."""
    step_size = torch.maximum(RELATIVE_STEP_SIZE * change.square().mean().sqrt(), change.abs().max() / 127)
    return (change / step_size).round().to(torch.int8), step_size


if __name__ == "__main__":
    pack_checkpoint(Path(sys.argv[1]), PACKED_DIRECTORY / sys.argv[2])
