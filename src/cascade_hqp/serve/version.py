"""The `model_version` that the server reports."""

import hashlib
from pathlib import Path

from cascade_hqp.io.caches import compute_content_digest
from cascade_hqp.io.file_names import escape_file_name

_MODEL_FILE_SUFFIXES = (".safetensors", ".onnx", ".json")


def compute_model_version(model: str, options: str) -> str:
    """Return the model's base name with a digest of `options` and, for a local model, of its files.

    Label Studio skips tasks that have a prediction of the same version, so retraining must change it.
    """
    path = Path(model)
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    files = [file for file in candidates if file.suffix.lower() in _MODEL_FILE_SUFFIXES and file.is_file()]
    digest = hashlib.sha256((compute_content_digest(files) + options).encode()).hexdigest()
    return f"{escape_file_name(path.absolute().name)}-{digest[:8]}"
