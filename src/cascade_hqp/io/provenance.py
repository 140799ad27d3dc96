"""Which images a checkpoint was trained on, so that it is never scored on them by accident."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from cascade_hqp.core.errors import InputError
from cascade_hqp.io.images import ImageSource, compute_pixel_digest
from cascade_hqp.io.prefetch import read_in_batches
from cascade_hqp.io.signatures import SignatureIndex, compute_signature

if TYPE_CHECKING:
    from cascade_hqp.structures.box_arrays import GroundTruthArrays
    from cascade_hqp.structures.detections import GroundTruth

TRAINING_IMAGES_NAME = "training_images.txt"
TRAINING_SIGNATURES_NAME = "training_signatures.txt"


def compute_image_digests(images: Iterable[ImageSource]) -> list[str]:
    """Return the `compute_pixel_digest` of each image, in order."""
    return [digest for batch in read_in_batches(compute_pixel_digest, images, 8) for digest in batch]


def save_training_images(directory: Path, digests: Iterable[str]) -> None:
    """Write `digests` beside the weights in `directory`, one on each line."""
    (directory / TRAINING_IMAGES_NAME).write_text("".join(f"{d}\n" for d in sorted(set(digests))), "ascii")


def load_training_images(checkpoint: str | os.PathLike[str]) -> frozenset[str]:
    """Return the digests saved with a checkpoint directory, an exported file or a Hub model, if any."""
    return frozenset(read_checkpoint_file(checkpoint, TRAINING_IMAGES_NAME).split())


def read_checkpoint_file(checkpoint: str | os.PathLike[str], file_name: str) -> str:
    """Return the text of a file beside a checkpoint's weights, or an empty string if it does not exist."""
    try:
        if Path(checkpoint).is_file():
            path = Path(checkpoint).with_name(file_name)
        elif Path(checkpoint).exists():
            path = Path(checkpoint, file_name)
        else:
            path = Path(hf_hub_download(str(checkpoint), file_name))
        return path.read_text("utf-8", errors="replace")
    except (FileNotFoundError, NotADirectoryError, EntryNotFoundError, HFValidationError):
        return ""


@dataclass(frozen=True)
class ImageIdentity:
    """`digest` identifies exact copies of an image, and `signature` near copies."""

    digest: str
    signature: bytes


def identify_images(
    images: Iterable[ImageSource], ground_truths: Iterable[GroundTruth | GroundTruthArrays]
) -> list[ImageIdentity]:
    """Decode each image and return its identity, in order."""

    def identify_image(pair: tuple[ImageSource, GroundTruth | GroundTruthArrays]) -> ImageIdentity:
        image, ground_truth = pair
        return ImageIdentity(
            compute_pixel_digest(image),
            compute_signature(image, np.asarray(ground_truth.boxes_xyxy[~ground_truth.iscrowd])),
        )

    batches = read_in_batches(identify_image, zip(images, ground_truths, strict=True), 8)
    return [identity for batch in batches for identity in batch]


@dataclass(frozen=True)
class TrainingRecord:
    """The images that a model was trained on. A checkpoint may have `digests` without `signatures`."""

    digests: frozenset[str] = frozenset()
    signatures: frozenset[bytes] = frozenset()

    @classmethod
    def from_checkpoint(cls, checkpoint: str | os.PathLike[str]) -> Self:
        """Load the record of a checkpoint. An empty name, which an untrained model has, gives an empty record."""
        if not checkpoint:
            return cls()
        lines = read_checkpoint_file(checkpoint, TRAINING_SIGNATURES_NAME).split()
        try:
            signatures = frozenset(map(bytes.fromhex, lines))
        except ValueError as error:
            raise InputError(
                f"{TRAINING_SIGNATURES_NAME} in '{checkpoint}' is damaged: {error}. Restore or delete the file."
            ) from error
        return cls(load_training_images(checkpoint), signatures)

    def with_images(self, identities: Sequence[ImageIdentity]) -> Self:
        return type(self)(
            self.digests | {identity.digest for identity in identities},
            self.signatures | {identity.signature for identity in identities},
        )

    def merge(self, other: Self) -> Self:
        return type(self)(self.digests | other.digests, self.signatures | other.signatures)

    def find_seen_images(self, identities: Iterable[ImageIdentity]) -> list[bool]:
        """Return whether the record holds each image or a near copy of it."""
        index = SignatureIndex(self.signatures)
        return [
            identity.digest in self.digests or len(index.find_near_copies(identity.signature)) > 0
            for identity in identities
        ]

    def save(self, directory: Path) -> None:
        save_training_images(directory, self.digests)
        lines = [f"{signature.hex()}\n" for signature in sorted(self.signatures)]
        (directory / TRAINING_SIGNATURES_NAME).write_text("".join(lines), "ascii")
