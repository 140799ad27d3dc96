"""The checkpoints that come with the package. Their backbone's pretrained weights come from the Hub."""

import hashlib
import shutil
from functools import partial
from pathlib import Path

from safetensors.torch import load, load_file, save_file
from transformers.utils import SAFE_WEIGHTS_NAME

from cascade_hqp.io.caches import get_or_create_cache_directory
from cascade_hqp.model.configuration import CascadeHqpConfig
from cascade_hqp.model.modeling import CascadeHqpForObjectDetection
from cascade_hqp.model.network.backbone import load_backbone

PACKED_DIRECTORY = Path(__file__).parent
LAYERS_NAME = "layers.safetensors"
BACKBONE_PREFIX = "model.backbone."
STEP_SIZE_SUFFIX = ".step_size"


def base_checkpoint() -> Path:
    """Return the directory of the class-agnostic network from which `train` starts, assembling it on first use."""
    return _assemble_checkpoint(PACKED_DIRECTORY / "base")


def starter_checkpoint() -> Path:
    """Return the directory of a detector of the 20 PASCAL VOC classes, assembling it on first use."""
    return _assemble_checkpoint(PACKED_DIRECTORY / "starter")


def nano_base_checkpoint() -> Path:
    """Return the directory of the class-agnostic nano model from which `train --preset nano` starts."""
    return PACKED_DIRECTORY / "nano"


def unpack_checkpoint(packed: Path, directory: Path) -> None:
    """Write the whole checkpoint. A fine-tuned backbone weight is packed as int8 steps from the pretrained one."""
    layers = load_file(packed / LAYERS_NAME)
    steps = {name: layers.pop(name) for name in list(layers) if name.startswith(BACKBONE_PREFIX)}
    config = CascadeHqpConfig.from_pretrained(packed)
    model = CascadeHqpForObjectDetection(config)
    model.load_state_dict(load_backbone(config.backbone_name).state_dict(prefix=BACKBONE_PREFIX) | layers)
    model.save_pretrained(directory)
    # The steps have the backbone's stored names, which unlike its attributes are stable across Transformers.
    if steps:
        weights_file = directory / SAFE_WEIGHTS_NAME
        weights = load(weights_file.read_bytes())
        for name in weights.keys() & steps.keys():
            weights[name] += steps[name] * steps[name + STEP_SIZE_SUFFIX]
        save_file(weights, weights_file, {"format": "pt"})
    for file in packed.iterdir():
        if file.name != LAYERS_NAME and not (directory / file.name).exists():
            shutil.copyfile(file, directory / file.name)


def _assemble_checkpoint(packed: Path) -> Path:
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(packed.iterdir())))).hexdigest()[:16]
    return get_or_create_cache_directory("starter", digest, partial(unpack_checkpoint, packed))
