"""Saves the project's checkpoint without replacing or deleting any file that `teach` did not write."""

import logging
import os
import tempfile
from collections.abc import Callable, Collection
from itertools import chain, count
from pathlib import Path

from cascade_hqp.data.formats.project import CheckpointRecord
from cascade_hqp.io.atomic import PARTIAL_PREFIX, write_atomically
from cascade_hqp.io.images import find_files
from cascade_hqp.teach.image_files import compute_digest
from cascade_hqp.teach.store import Store

DEFAULT_DIRECTORY = "model"
FALLBACK_DIRECTORY = "model-teach"

_Digests = dict[str, tuple[str, ...]]

logger = logging.getLogger(__name__)


def save_checkpoint(store: Store, write_files: Callable[[Path], None]) -> None:
    """Move the files that `write_files` puts in a new directory into the project's checkpoint directory."""
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=store.directory) as temporary_directory:
        staging = Path(temporary_directory, DEFAULT_DIRECTORY)
        with write_atomically(staging) as partial:  # It resets the file modes that `safetensors` restricts.
            write_files(partial)
        digests: _Digests = {
            path.relative_to(staging).as_posix(): (compute_digest(path),) for path in find_files(staging)
        }
        previous = _choose_directory(store, digests)
        directory = store.directory / previous.directory
        owned_files = previous.digests

        # Both versions are recorded first, so that an interrupted save leaves only files that are ours.
        both_digests = {
            name: owned_files.get(name, ()) + digests.get(name, ()) for name in owned_files | digests
        }
        store.update_manifest(checkpoint=CheckpointRecord(directory=directory.name, digests=both_digests))
        for name in digests:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(directory / name)
        for name in owned_files.keys() - digests.keys():
            (directory / name).unlink()
        store.update_manifest(checkpoint=CheckpointRecord(directory=directory.name, digests=digests))


def _choose_directory(store: Store, file_names: Collection[str]) -> CheckpointRecord:
    """Return the first directory in which `file_names` replace no user's model, and our files in it."""
    current = store.manifest.checkpoint
    numbered_names = (f"{FALLBACK_DIRECTORY}-{number}" for number in count(2))
    for name in chain([DEFAULT_DIRECTORY, FALLBACK_DIRECTORY], numbered_names):
        directory = store.directory / name
        recorded_digests = current.digests if current and current.directory == name else {}
        owned_files = _find_owned_files(directory, recorded_digests)
        if _is_writable(directory, owned_files, {*file_names, *recorded_digests}):
            break
    if name != DEFAULT_DIRECTORY and not recorded_digests:
        logger.warning(
            "%s holds a model that teach has no record of, and stays as it is. teach saves its own to %s.",
            store.directory / DEFAULT_DIRECTORY,
            directory,
        )
    return CheckpointRecord(directory=name, digests=owned_files)


def _is_writable(directory: Path, owned_names: Collection[str], checkpoint_names: Collection[str]) -> bool:
    """Return whether `directory` is free, or holds our unchanged checkpoint and perhaps unrelated files."""
    if not os.path.lexists(directory):
        return True
    if directory.is_symlink() or not directory.is_dir():
        return False
    if not owned_names:
        return not any(directory.iterdir())
    return all(name in owned_names for name in checkpoint_names if os.path.lexists(directory / name))


def _find_owned_files(directory: Path, recorded_digests: _Digests) -> _Digests:
    """Return the digest of each file in `directory` that is still as `teach` wrote it."""
    owned_files: _Digests = {}
    for path in find_files(directory):
        name = path.relative_to(directory).as_posix()
        if name in recorded_digests and not path.is_symlink():
            digest = compute_digest(path)
            if digest in recorded_digests[name]:
                owned_files[name] = (digest,)
    return owned_files
