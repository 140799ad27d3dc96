"""A model-labelled dataset from a directory of images."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from datasets import Features, Value
from tqdm.auto import tqdm

from cascade_hqp.core.defaults import DEFAULT_BATCH_SIZE
from cascade_hqp.core.devices import Device
from cascade_hqp.core.errors import InputError
from cascade_hqp.core.phrases import ClassSpec
from cascade_hqp.data.rows import Row, has_labels
from cascade_hqp.data.schema import create_detection_features
from cascade_hqp.io.caches import compute_content_digest
from cascade_hqp.io.cards import format_credits_table
from cascade_hqp.io.file_names import escape_file_name
from cascade_hqp.io.images import check_image
from cascade_hqp.io.outputs import OutputDirectory
from cascade_hqp.io.sources import find_input_images
from cascade_hqp.labeling.pseudo_labels import Annotator, AnnotatorSource
from cascade_hqp.labeling.verifier import DEFAULT_VERIFIER
from cascade_hqp.synthesis.run import SynthesisConfig, SynthesisStage, resolve_batch_size, run_synthesis
from cascade_hqp.synthesis.summary import SynthesisSummary

UNREADABLE = "Skipped as unreadable"

_COMMAND = "label"
_SHARD_SIZE = 32  # Images are stored without re-encoding, and camera files can be large.

logger = logging.getLogger(__name__)


def label_photos(
    photos: str | Path,
    classes: ClassSpec | None = None,
    out: str | Path = "labelled",
    *,
    annotator: AnnotatorSource | None = None,
    threshold: float | None = None,
    verifier: str | None = DEFAULT_VERIFIER,
    batch_size: int = DEFAULT_BATCH_SIZE,
    device: Device | None = None,
) -> SynthesisSummary | None:
    """Detect every class in every image under `photos`, and write or resume the dataset directory `out`.

    Images without detections are kept as backgrounds. Unreadable files are logged and counted.

    Args:
        classes: The prompts of an open-vocabulary annotator, or the subset of a trained one's classes to keep.
        annotator: A `Detector`, or a name for `Detector.from_pretrained`. By default OWL-ViT.
        threshold: Keep exactly the boxes with at least this score. By default each class's threshold is
            calibrated on the images, and boxes slightly below it become ignore regions.
        verifier: The SigLIP model that checks an open-vocabulary annotator's classes, or `None`.

    Returns:
        The summary, or `None` in a process that finished before the others.
    """
    directory = Path(photos)
    all_paths = find_input_images(directory)
    OutputDirectory(out, _COMMAND).check_usable()
    model = Annotator(annotator, classes, threshold=threshold, verifier=verifier, device=device)
    # Unreadable files are excluded from the settings digest, so a run resumes after they are removed.
    skipped = Counter[str]()
    progress = tqdm(all_paths, "checking", unit="image", leave=False, disable=None)
    paths = [path for path in progress if _read_or_skip(_validate_image, path, skipped)]
    if not paths:
        raise InputError(f"None of the images in {directory} can be read.")

    config = SynthesisConfig(
        command=_COMMAND,
        count=len(paths),
        seed=0,
        shard_size=_SHARD_SIZE,
        stages=[
            SynthesisStage("labelling", lambda: functools.partial(_annotate_rows, model, paths, batch_size))
        ],
        selector=model.selector,
        final_transform=functools.partial(_attach_images, directory, paths, ", ".join(model.phrases)),
        skipped=skipped,
        features=Features(
            {**create_detection_features(model.class_names, with_scores=True), "prompt": Value("string")}
        ),
        settings={**model.settings, "photos": compute_content_digest(paths)[:16]},
        title="Model-labelled photos",
        description=(
            "The labels are model-made and nobody has checked them. A detector looked for every class in every "
            f"photo. {model.describe_selection()} The photos keep their own licences.\n\n"
            + format_credits_table({role: name for role, name in model.models.items() if name})
        ),
    )
    return run_synthesis(config, Path(out))


def _validate_image(path: Path) -> Path:
    check_image(path)
    return path


def _read_or_skip(read: Callable[[Path], Any], path: Path, events: Counter[str]) -> Any:
    try:
        return read(path)
    except InputError as error:
        logger.warning("%s", error)
        events[UNREADABLE] += 1
        return None


def _annotate_rows(
    annotator: Annotator, paths: Sequence[Path], batch_size: int, rows: list[Row], events: Counter[str]
) -> list[Row]:
    annotated = []
    for batch in batched(rows, resolve_batch_size(annotator.detector.device, batch_size)):
        images = {}
        for row in batch:
            image = _read_or_skip(annotator.detector.load_input, paths[row["image_id"]], events)
            if image is not None:
                images[row["image_id"]] = image
        for (index, image), candidates in zip(images.items(), annotator(list(images.values())), strict=True):
            annotated.append(
                {
                    "image_id": index,
                    "width": image.width,
                    "height": image.height,
                    "candidates": candidates.to_cell(),
                }
            )
    return annotated


def _attach_images(
    directory: Path, paths: Sequence[Path], prompt: str, rows: list[Row], events: Counter[str]
) -> list[Row]:
    for row in rows:
        path = paths[row["image_id"]]
        name = escape_file_name(path.relative_to(directory).as_posix())
        row |= {"image": {"path": str(path)}, "file_name": name, "prompt": prompt}
        events["Kept with nothing found"] += not has_labels(row)
    return rows
