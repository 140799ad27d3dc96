"""Cache keys derived from a model's weights."""

import hashlib

from torch import nn


def compute_weights_digest(model: nn.Module) -> str:
    """Return the SHA-256 of the float32 tensors in `model.state_dict()`, ordered by name."""
    digest = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.contiguous().numpy(force=True))
    return digest.hexdigest()
