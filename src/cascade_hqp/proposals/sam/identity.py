"""The identity of the weights that a SAM's name refers to, determined without loading them."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from transformers.utils import CONFIG_NAME, cached_file

from cascade_hqp.core.errors import translate_model_errors
from cascade_hqp.io.caches import compute_content_digest, get_or_create_cache_directory

_MODEL_FILES = (CONFIG_NAME, "*.safetensors", "*.bin")


@dataclass(frozen=True)
class SamWeights:
    """A `name` as it stands now: a `commit` of a Hub repository, or local `files` in a certain `state`."""

    name: str
    commit: str | None = None
    files: tuple[Path, ...] = ()
    state: tuple[tuple[int, ...], ...] = ()

    @property
    def identity(self) -> str:
        """A string that differs for other weights. Local files give the same one wherever they are copied."""
        return f"{self.name}@{self.commit}" if self.commit else f"sha256:{_get_cached_digest(self)}"


def find_weights(name: str) -> SamWeights:
    """Return what a Hub name, a Transformers directory or a `.pth` file holds now."""
    path = Path(name)
    with translate_model_errors(name):
        if not path.exists() and not is_original_format(name):
            return SamWeights(name, _resolve_hub_commit(name))
        paths = [path]
        if path.is_dir():
            paths = [file for pattern in _MODEL_FILES for file in path.glob(pattern)]
        files = tuple(file.resolve() for file in sorted(paths))
        # Copying tools can restore a file's modification time, but not its change time.
        state = tuple(
            (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in map(Path.stat, files)
        )
    return SamWeights(name, files=files, state=state)


def get_portable_name(name: str) -> str:
    """Return a Hub name as it is, and for local weights a digest, which reveals no path."""
    return find_weights(name).identity if Path(name).exists() else name


def is_original_format(name: str) -> bool:
    """Return whether `name` is a checkpoint of Meta's `segment_anything`."""
    return Path(name).suffix.lower() in (".pth", ".pt")


@functools.cache
def _resolve_hub_commit(name: str) -> str:
    # The Hub's cache keeps each commit's files in a directory of that name.
    return Path(cached_file(name, CONFIG_NAME)).parent.name


@functools.lru_cache(maxsize=16)
def _get_cached_digest(weights: SamWeights) -> str:
    """Hash the files once for each state, since hashing ViT-H takes longer than many cache lookups."""
    key = hashlib.sha256(repr((weights.files, weights.state)).encode()).hexdigest()

    def write_digest(directory: Path) -> None:
        (directory / "sha256").write_text(compute_content_digest(weights.files))

    try:
        return (get_or_create_cache_directory("digests", key, write_digest) / "sha256").read_text()
    except OSError:  # A full or read-only disk.
        return compute_content_digest(weights.files)
