"""Discovery of the Parquet shards in a directory, and resolution of the image paths in their rows."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.formats.hub_layouts import ImageLocator, has_label_columns, read_hub_splits
from cascade_hqp.data.formats.parquet import read_shards
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.splits import infer_split_from_directory, infer_split_from_name
from cascade_hqp.io.cards import CARD_NAME, list_declared_shards
from cascade_hqp.io.shards import read_schema

logger = logging.getLogger(__name__)

_SHARD_NUMBER = re.compile(r"(?<![v\d])\d+(?:(-of-\d+)(-[0-9a-f]+)?|-[0-9a-f-]{16,})?")

Shards = dict[str, list[Path]]  # By split.


def find_shard_sets(directory: DatasetDirectory, choice: str | None) -> dict[str, Shards]:
    """Return the configurations in the directory's card or, without any, the shards of each subdirectory.

    If the card has a `default` configuration and `choice` is None, only that is returned.
    """
    shards = directory.list_files(".parquet")
    declared = _read_declared_sets(directory.root, set(shards)) if shards else {}
    if declared:
        return {"default": declared["default"]} if choice is None and "default" in declared else declared
    groups = defaultdict(list)
    for shard in shards:
        parts = shard.relative_to(directory.root).parent.parts
        name = "/".join(part for part in parts if not infer_split_from_directory(PurePath(part)))
        groups[name or "."].append(shard)
    # Beside image files, a Parquet file counts only if it has label columns.
    return {
        name: group_shards_by_split(directory.root, group)
        for name, group in groups.items()
        if not directory.local_images or any(has_label_columns(read_schema(shard).names) for shard in group)
    }


def group_shards_by_split(root: Path, shards: Sequence[Path]) -> Shards:
    """Sort shards into splits by their names."""
    by_split = defaultdict(list)
    for shard in shards:
        relative = shard.relative_to(root)
        # The Hub's shard naming, which allows any split name.
        numbered = re.fullmatch(r"(\w+)-\d{5}(-of-\d{5}.*)?", shard.stem)
        declared_split = numbered[1] if numbered and "data" in relative.parts[-3:] else None
        split = (
            declared_split or infer_split_from_name(shard.stem) or infer_split_from_directory(relative.parent)
        )
        by_split[split or "train"].append(shard)
    return by_split


def read_shard_set(
    directory: DatasetDirectory, shards: Shards, box_format: str | None
) -> Mapping[str, Dataset]:
    """Read each split's shards into the dataset schema.

    Raises:
        InputError: If a split's files are not one numbered series, for example if one is a backup copy.
    """
    for split, group in shards.items():
        directory.require_inside(group, directory.root)
        series = {_SHARD_NUMBER.sub(r"\1", shard.stem): shard for shard in group}
        if len(series) > 1:
            raise InputError(
                f"{directory.root} holds several sets of labels for the {split} split: "
                f"{format_truncated_list(list(series.values()))}. Pass one file, remove those that are out of date, "
                f"or number them all, as in {split}-00000.parquet."
            )
    splits = {split: read_shards(files) for split, files in shards.items()}
    first = next(iter(shards.values()))[0]
    return read_hub_splits(splits, directory.root, box_format, create_lookup_locator(directory, first))


def create_lookup_locator(directory: DatasetDirectory, label_path: Path) -> ImageLocator:
    """Return a locator that looks images up in `directory`, as for any label file."""

    def locate_images(paths: Sequence[str], split: str) -> list[Path]:
        images = directory.require_images(paths, label_path, split)
        directory.require_inside(images, label_path)
        return images

    return locate_images


def create_validating_locator(directory: DatasetDirectory, source: object) -> ImageLocator:
    """Return a locator that uses paths verbatim and rejects those outside `directory`."""

    def locate_images(paths: Sequence[str], _split: str) -> list[Path]:
        images = list(map(Path, paths))
        directory.require_inside(images, source)
        return images

    return locate_images


def _read_declared_sets(root: Path, present: set[Path]) -> dict[str, Shards]:
    sets: dict[str, Shards] = defaultdict(dict)
    for (config, split), shards in list_declared_shards(root).items():
        missing = [shard for shard in shards if not shard.exists()]
        if missing:
            logger.warning(
                "%s lists %d missing files: %s.",
                root / CARD_NAME,
                len(missing),
                format_truncated_list(missing),
            )
        existing_shards = [shard for shard in dict.fromkeys(shards) if shard in present]
        if existing_shards:
            sets[config][split] = existing_shards
    return sets
