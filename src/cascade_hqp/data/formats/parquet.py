"""Hub-style dataset directories: Parquet shards that embed their images, and a card."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from datasets import Dataset, Features
from datasets.table import MemoryMappedTable

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.ignore_regions import (
    IGNORE_REGIONS,
    get_stored_features,
    split_ignore_regions,
)
from cascade_hqp.data.schema import iterate_undecoded_rows
from cascade_hqp.io.atomic import write_atomically, write_file
from cascade_hqp.io.caches import compute_content_digest, get_cache_root, get_or_create_cache_directory
from cascade_hqp.io.shards import (
    ROW_GROUP_BYTES,
    ROW_GROUP_SIZE,
    open_shard_writer,
    read_batches,
    read_schema,
)

_SHARD_BYTES = 500 * 10**6
_SHARDS_PER_DIRECTORY = 1000  # Per split. The Hub allows 10,000 files per directory.

Row = Mapping[str, Any]


def get_shard_path(directory: Path, split: str, index: int) -> Path:
    """Return a shard's path: in `data`, and from index 1000 in `data/train_001` and so on."""
    overflow = index // _SHARDS_PER_DIRECTORY
    return (
        directory / "data" / (f"{split}_{overflow:03d}" if overflow else "") / f"{split}-{index:05d}.parquet"
    )


def write_shard(path: Path, rows: Iterable[Row], features: Features) -> None:
    """Write `rows` to `path` atomically, with their images embedded."""
    _write_groups(path, _iterate_row_groups(rows, features), features)


def write_card(directory: Path, body: str = "", metadata: Mapping[str, Any] | None = None) -> Path:
    """Write the `README.md` whose `configs` list the current shards for `load_dataset`."""
    # `load_dataset` fails on a shard without rows.
    shards = [
        path for path in sorted(directory.glob("data/**/[!.]*.parquet")) if pq.read_metadata(path).num_rows
    ]
    files: dict[str, dict[str, None]] = {}
    for shard in shards:
        split = shard.stem.rpartition("-")[0]
        name = shard.name if shard.parent == directory / "data" else f"{split}_[0-9][0-9][0-9]/*.parquet"
        files.setdefault(split, {})[f"data/{name}"] = None
    config = {
        "config_name": "default",
        # `load_dataset` keys its cache on the directory's name and this header, not on the shards.
        "description": f"Content digest {compute_content_digest(shards)}",
        "data_files": [{"split": split, "path": list(paths)} for split, paths in files.items()],
    }
    header = {"task_categories": ["object-detection"], **(metadata or {}), "configs": [config]}
    write_file(directory / "README.md", f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n{body}")
    return directory / "README.md"


def write_parquet(splits: Mapping[str, Dataset], directory: Path) -> None:
    """Write every split, with all of its columns, and a card."""
    for split, dataset in splits.items():
        groups = _iterate_row_groups(iterate_undecoded_rows(dataset), dataset.features)
        for index, first in enumerate(groups):
            shard = _take_bytes(_SHARD_BYTES, itertools.chain([first], groups))
            _write_groups(get_shard_path(directory, split, index), shard, dataset.features)
    counts = "".join(f"| {split} | {len(dataset)} |\n" for split, dataset in splits.items())
    intro = "`objects.bbox` is `[x, y, width, height]` in pixels of the upright image."
    if any("score" in dataset.features["objects"] for dataset in splits.values()):
        intro += " The boxes are model-labelled, with the confidence in `objects.score`."
        intro += f" Boxes in `{IGNORE_REGIONS}` are doubtful: neither objects nor background."
    write_card(directory, f"# Object detection dataset\n\n{intro}\n\n| Split | Images |\n|---|---|\n{counts}")


def read_shards(shards: Sequence[Path]) -> Dataset:
    """Return the rows of `shards`, memory-mapped from an Arrow copy that is cached under their content."""
    stats = [(str(path), path.stat()) for path in shards]
    state = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    # An empty marker file in the cache entry avoids hashing shards whose `stat` is unchanged.
    marker_name = f"{hashlib.sha256(repr(state).encode()).hexdigest()}.seen"
    marker = next(get_cache_root().glob(f"datasets/[!.]*/{marker_name}"), None)
    key = marker.parent.name if marker else compute_content_digest(shards)[:32]
    directory = get_or_create_cache_directory(
        "datasets", key, lambda new: _unpack_shards(shards, new / "rows.arrow")
    )
    with suppress(OSError):
        (directory / marker_name).touch()
    table = MemoryMappedTable.from_file(str(directory / "rows.arrow"))
    return Dataset(table, fingerprint=key)


def _unpack_shards(shards: Sequence[Path], target: Path) -> None:
    features = _read_features(shards[0])
    with pa.ipc.new_stream(target, features.arrow_schema) as writer:
        for shard in shards:
            if _read_features(shard) != features:
                raise InputError(
                    f"{shard} has other columns or classes than {shards[0].name}. "
                    "Keep each dataset in a directory of its own."
                )
            for batch in read_batches(shard):
                writer.write_batch(_conform_batch(batch, features.arrow_schema))


def _read_features(shard: Path) -> Features:
    return get_stored_features(Features.from_arrow_schema(read_schema(shard)))


def _conform_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Cast `batch` to `schema`, adding a null `ignore_regions` column if the shard has none."""
    if IGNORE_REGIONS in schema.names and IGNORE_REGIONS not in batch.schema.names:
        batch = batch.append_column(IGNORE_REGIONS, pa.nulls(len(batch), schema.field(IGNORE_REGIONS).type))
    return batch.select(schema.names).cast(schema)


def _iterate_row_groups(rows: Iterable[Row], features: Features) -> Iterator[pa.Table]:
    stored_features = get_stored_features(features)
    schema = stored_features.arrow_schema
    group = []
    size = 0
    for row in rows:
        if stored_features is not features:
            row = {**row, **split_ignore_regions(row["objects"])}
        image = _embed_image(row, features)
        group.append({**row, "image": image})
        size += len(image["bytes"])
        if size >= ROW_GROUP_BYTES or len(group) == ROW_GROUP_SIZE:
            yield pa.Table.from_pylist(group, schema)
            group, size = [], 0
    if group:
        yield pa.Table.from_pylist(group, schema)


def _take_bytes(limit: int, groups: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield groups until they add up to `limit` bytes, and leave the rest in the iterator."""
    for group in groups:
        yield group
        limit -= group.nbytes
        if limit <= 0:
            return


def _write_groups(path: Path, groups: Iterable[pa.Table], features: Features) -> None:
    schema = get_stored_features(features).arrow_schema
    with write_atomically(path) as partial, open_shard_writer(partial, schema) as writer:
        for group in groups:
            writer.write_table(group)


def _embed_image(row: Row, features: Features) -> dict[str, Any]:
    image = row["image"]
    cell = image if isinstance(image, Mapping) else features["image"].encode_example(image)
    # Store only `file_name`: the absolute path would disclose local directories.
    return {"bytes": cell.get("bytes") or Path(cell["path"]).read_bytes(), "path": row.get("file_name")}
