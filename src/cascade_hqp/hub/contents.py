"""Selection of the files to upload, and their redacted copy."""

import json
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from tqdm.auto import tqdm

from cascade_hqp.core.errors import InputError
from cascade_hqp.hub.image_metadata import strip_metadata
from cascade_hqp.hub.local_paths import redact_file_name, redact_settings, redact_text
from cascade_hqp.io.cards import CARD_NAME, is_local_model, list_declared_shards, read_card
from cascade_hqp.io.provenance import TRAINING_IMAGES_NAME, TRAINING_SIGNATURES_NAME
from cascade_hqp.io.shards import open_shard_writer, read_batches, read_schema

# Allowlists, so that credentials, scripts, logs and unrelated images are never uploaded.
TRAINING_ARTIFACTS = ("training.json", "curves.png", TRAINING_IMAGES_NAME, TRAINING_SIGNATURES_NAME)
_LICENSE_FILES = tuple(
    stem + suffix for stem in ("LICENSE", "LICENCE", "NOTICE") for suffix in ("", ".md", ".txt")
)
_TOKENIZER_FILES = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt"),
)
_CONFIG, _PROCESSOR = "config.json", "preprocessor_config.json"
_CONFIG_FILES = (_CONFIG, _PROCESSOR, "processor_config.json", "tokenizer_config.json", "training.json")
_WEIGHTS, _WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
_FILES_PER_DIRECTORY = 10_000


@dataclass(frozen=True)
class UploadContents:
    """The files of `directory` to upload. `rewritten` maps file names to replacement text."""

    directory: Path
    kind: Literal["model", "dataset"]
    files: list[str]
    rewritten: dict[str, str]

    def write_copy(self, copy: Path) -> None:
        for name in tqdm(self.files, "Preparing", unit="file", leave=False, disable=None, delay=2):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            if name in self.rewritten:
                (copy / name).write_bytes(self.rewritten[name].encode())
            elif name.endswith(".parquet"):
                _write_redacted_shard(self.directory / name, copy / name)
            else:
                shutil.copyfile(self.directory / name, copy / name)


def collect_upload_contents(directory: Path, sam_model: str | None = None) -> UploadContents:
    """Return the files to upload from `directory`, or raise if they could not be loaded on another machine."""
    kind: Literal["model", "dataset"]
    if (directory / _CONFIG).is_file() and any(directory.glob("*.safetensors")):
        kind = "model"
        rewritten = _redact_model_configs(directory, sam_model)
        required = [*_list_weight_files(directory), *_list_module_files(directory)]
        optional = (*TRAINING_ARTIFACTS, *_TOKENIZER_FILES, *_LICENSE_FILES)
    elif any(directory.glob("data/*.parquet")):
        kind = "dataset"
        rewritten = {}
        required = [CARD_NAME, *_list_shard_files(directory)]
        optional = _LICENSE_FILES
    else:
        raise InputError(
            f"{directory} is neither a checkpoint (config.json and *.safetensors) nor a Parquet dataset "
            "(data/*.parquet). If a run is writing it, let that finish. "
            "Turn other datasets into Parquet with `cascade-hqp convert`."
        )
    missing = [name for name in required if not (directory / name).is_file()]
    if missing:
        raise InputError(
            f"{directory} has no {missing[0]}. Let the run that writes it finish, or write it anew."
        )
    if (directory / CARD_NAME).is_file():
        rewritten[CARD_NAME] = redact_text(read_card(directory).content)
    present = [name for name in optional if (directory / name).is_file()]
    return UploadContents(directory, kind, sorted({*required, *present, *rewritten}), rewritten)


def _redact_model_configs(directory: Path, sam_model: str | None) -> dict[str, str]:
    settings = {name: _read_json(directory / name) for name in _CONFIG_FILES if (directory / name).is_file()}
    if not settings.keys() & {_PROCESSOR, "processor_config.json"}:
        raise InputError(
            f"{directory} has no {_PROCESSOR}. Save the image processor there with `save_pretrained`."
        )
    processor = settings.get(_PROCESSOR, {})
    sam = processor.get("sam")
    if isinstance(sam, dict) and "model" in sam:
        if sam_model:
            sam["model"] = sam_model
        elif is_local_model(sam["model"]):
            if processor.get("use_sam", True) or processor.get("sam_refinement"):
                raise InputError(
                    f"{directory} needs the SAM at {sam['model']}, which other machines lack. Name the same SAM on "
                    "the Hub with --sam-model: Meta's are facebook/sam-vit-base, -large and -huge. "
                    "Upload a SAM of your own first, with `hf upload`."
                )
            del sam["model"]
    return {name: json.dumps(redact_settings(values), indent=2) + "\n" for name, values in settings.items()}


def _list_weight_files(directory: Path) -> list[str]:
    if (directory / _WEIGHTS).is_file() or not (directory / _WEIGHTS_INDEX).is_file():
        return [_WEIGHTS]
    shards = _read_json(directory / _WEIGHTS_INDEX).get("weight_map", {}).values()
    return [_WEIGHTS_INDEX, *(Path(shard).name for shard in shards)]


def _list_module_files(directory: Path) -> list[str]:
    """Return the Python files that `trust_remote_code=True` imports."""
    classes = _read_json(directory / _CONFIG).get("auto_map", {}).values()
    modules = [str(name).partition(".")[0] for name in classes]
    return [f"{module}.py" for module in modules if module.isidentifier()]


def _list_shard_files(directory: Path) -> list[str]:
    listed = [shard for shards in list_declared_shards(directory).values() for shard in shards]
    shards = listed or list(directory.glob("data/[!.]*.parquet"))
    if max(Counter(shard.parent for shard in shards).values(), default=0) > _FILES_PER_DIRECTORY:
        raise InputError(
            f"{directory} has more than {_FILES_PER_DIRECTORY:,} shards in one directory, which the Hub refuses. "
            "Write it anew, in larger shards, with `cascade-hqp convert`."
        )
    return [shard.relative_to(directory).as_posix() for shard in shards]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Correct it, or save it again.") from error


def _write_redacted_shard(shard: Path, target: Path) -> None:
    stored = read_schema(shard)
    schema = stored.remove_metadata()
    features = (stored.metadata or {}).get(b"huggingface")
    if features:
        schema = schema.with_metadata({"huggingface": json.dumps(_redact_cell(json.loads(features)))})
    with open_shard_writer(target, schema) as writer:
        for batch in read_batches(shard):
            try:
                columns = [_redact_column(batch[field.name], field.name) for field in schema]
            except InputError as error:
                raise InputError(f"{shard}: {error}") from error
            writer.write_batch(pa.record_batch(columns, schema=schema))


def _redact_column(column: pa.Array, name: str) -> pa.Array:
    if not any(kind in str(column.type) for kind in ("string", "binary")):
        return column
    return pa.array([_redact_cell(cell, name) for cell in column.to_pylist()], column.type)


def _redact_cell(cell: Any, name: str = "") -> Any:
    if isinstance(cell, str):
        is_file_name = name.endswith(("path", "file_name", "filename"))
        return redact_file_name(cell) if is_file_name else redact_text(cell)
    if isinstance(cell, bytes):
        with suppress(InputError):  # A plain binary column may hold anything, images included.
            return strip_metadata({"bytes": cell})
    if isinstance(cell, list):
        return [_redact_cell(item, name) for item in cell]
    if not isinstance(cell, dict):
        return cell
    if cell.keys() == {"bytes", "path"} and (cell["bytes"] or cell["path"]):
        if not cell["bytes"]:
            raise InputError(f"{cell['path']} is only a path. Embed the images with `cascade-hqp convert`.")
        return {"bytes": strip_metadata(cell), "path": _redact_cell(cell["path"], "path")}
    return {key: _redact_cell(value, key) for key, value in cell.items()}
