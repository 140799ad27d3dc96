"""Why a model failed to load, as a message that names the cause and the fix."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

_CONFIG_NAMES = ("config.json", "model_index.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".onnx")
_TORCH_SUFFIXES = (".pt", ".pth")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".7z", ".rar")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MAX_LISTED_FILES = 3


def explain_load_failure(name: str, error: BaseException) -> str:
    """Return the cause and the fix of an `error` from loading the path or Hub repository `name`."""
    path = Path(name)
    summary = str(error).strip().partition("\n")[0]
    if isinstance(error, ImportError | PermissionError):
        return summary
    if path.is_dir():
        return _explain_directory(path) or f"{summary}\nIf a file is damaged, copy or save the model again."
    if path.exists():
        return _explain_file(path)
    return _explain_hub_failure(name, error, summary)


def _explain_file(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _TORCH_SUFFIXES:  # These are zip files too.
        return "it is a PyTorch weights file. Pass a Transformers model directory, which has config.json."
    if suffix in _ARCHIVE_SUFFIXES or zipfile.is_zipfile(path):
        return f"it is a {suffix or 'zip'} archive. Extract it, and pass the directory that has config.json."
    if (path.parent / "config.json").is_file():
        return f"it is a single file. Pass its directory, '{path.parent}'."
    return "it is a single file. Pass a model directory, which has config.json and the weights."


def _explain_directory(directory: Path) -> str | None:
    names = sorted(path.name for path in directory.glob("[!.]*"))
    if not names:
        return "the directory is empty. Train or copy the model again."
    if not set(names) & set(_CONFIG_NAMES):
        nested_configs = sorted(directory.glob("[!.]*/config.json"))
        if nested_configs:
            return f"the directory has no config.json. Pass its subdirectory '{nested_configs[0].parent}'."
        listing = ", ".join(names[:_MAX_LISTED_FILES]) + (", ..." if len(names) > _MAX_LISTED_FILES else "")
        return f"the directory has no config.json, so it is not a model. It contains {listing}."
    if not any(path.suffix in _WEIGHT_SUFFIXES for path in directory.rglob("*")):
        return "the directory has no weights (model.safetensors). Copy or save the model again."
    return None


def _explain_hub_failure(name: str, error: BaseException, summary: str) -> str:
    # Imported here so that `--help`, which imports this module, does not load the Hub client.
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    causes = list(_iterate_causes(error))
    if not _HUB_NAME.fullmatch(name) or name.lower().endswith(_TORCH_SUFFIXES + _ARCHIVE_SUFFIXES):
        return "there is no such file or directory."
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return (
            f"it is gated. Open https://huggingface.co/{name}, accept its terms and run `hf auth login`, "
            "or choose another model."
        )
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        return (
            "it is neither a directory nor a Hub repository that you can read. "
            "Check the name; for a private repository, run `hf auth login`."
        )
    return f"{summary}\nThere is no directory of that name. Check the name and your connection to the Hub."


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
