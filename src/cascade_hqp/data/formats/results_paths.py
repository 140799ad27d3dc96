"""Distinguishing a results path from a model path, without importing a large library."""

import re
from pathlib import Path

_RESULT_FILE_NAMES = ("detections.jsonl", "detections.json", "predictions.json", "*_predictions.json")
_MODEL_FILE_NAMES = ("config.json", "*.onnx")
_NUMERIC_ROW = re.compile(rb"\s*\d[\d.]*([ \t]+[-+\d.,eE]+){4}")
# Hidden, so that no reader takes it for a label file.
_MODEL_NAME_FILE = ".detections-model"


def find_results(path: Path) -> Path | None:
    """Return the results file, or the directory of YOLO text rows, that `path` is or holds.

    `path` may be the output directory of `detect`, Ultralytics or YOLOv5. Return None if it may be a model.
    """
    if not path.is_dir():
        return path if path.suffix.lower() in (".json", ".jsonl") else None
    if any(any(path.glob(pattern)) for pattern in _MODEL_FILE_NAMES):
        return None
    for pattern in _RESULT_FILE_NAMES:
        files = list(path.glob(pattern))
        if len(files) == 1:
            return files[0]
    for directory in (path / "labels", path):
        if any(map(_starts_with_numeric_row, list_text_results(directory))):
            return directory
    return None


def list_text_results(directory: Path) -> list[Path]:
    """Return the text files in `directory` that may each hold one image's rows."""
    return sorted(file for file in directory.glob("[!.]*.txt") if file.name != "classes.txt")


def save_model_name(output_directory: Path, model_name: str | None) -> None:
    """Record which model made the `detections.json(l)` in `output_directory`, for `read_model_name`."""
    name = model_name or ""
    if name and Path(name).exists():
        name = str(Path(name).resolve())
    (output_directory / _MODEL_NAME_FILE).write_text(name, "utf-8", errors="surrogateescape")


def read_model_name(results_path: Path) -> str | None:
    """Return the path or Hub id of the model that `detect` ran to write `results_path`, if it is recorded."""
    file = results_path.parent / _MODEL_NAME_FILE
    if results_path.stem != "detections" or not file.is_file():
        return None
    return file.read_text("utf-8", errors="surrogateescape") or None


def _starts_with_numeric_row(file: Path) -> bool:
    with file.open("rb") as stream:
        return bool(_NUMERIC_ROW.match(stream.read(256)))
