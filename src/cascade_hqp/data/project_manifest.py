"""Recognizing the project directory of `cascade-hqp teach` by its manifest."""

from pathlib import Path
from typing import Final

MANIFEST_NAME = "project.json"
PROJECT_FORMAT: Final = "cascade-hqp-project"


def is_project(directory: Path) -> bool:
    manifest = directory / MANIFEST_NAME
    return manifest.is_file() and f'"{PROJECT_FORMAT}"'.encode() in manifest.read_bytes()
