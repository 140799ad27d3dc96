"""A dataset of pasted scenes."""

import functools
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch
from datasets import Features, Value
from PIL import Image

from cascade_hqp.core.devices import Device
from cascade_hqp.core.errors import InputError
from cascade_hqp.data.rows import Row, create_image_cells, create_objects_cell
from cascade_hqp.data.schema import create_detection_features
from cascade_hqp.io.caches import compute_content_digest
from cascade_hqp.io.images import check_image
from cascade_hqp.io.sources import find_input_images
from cascade_hqp.synthesis.paste.backgrounds import (
    BackgroundSampler,
    create_background_sampler,
    draw_background,
)
from cascade_hqp.synthesis.paste.cutouts import SegmentFunction, find_object_images, read_cutout
from cascade_hqp.synthesis.paste.scenes import SceneSettings, compose_scene
from cascade_hqp.synthesis.run import SYNTHESIZE, RowTransform, SynthesisConfig, SynthesisStage, run_synthesis
from cascade_hqp.synthesis.summary import SynthesisSummary

_SHARD_SIZE = 128
_MAX_THREADS = 8  # Beyond this, threads mostly wait for the GIL.


def paste_objects(
    objects: str | Path | Mapping[str, Sequence[Image.Image]],
    out: str | Path,
    *,
    count: int = 1000,
    backgrounds: str | Path | None = None,
    seed: int = 0,
    settings: SceneSettings | None = None,
    sam_model: str | None = None,
    device: Device | None = None,
) -> SynthesisSummary | None:
    """Paste objects into `count` scenes and write them to the dataset directory `out`, or resume doing so.

    Args:
        objects: A directory with one subdirectory or one file for each class, or images by class name.
            SAM segments an image that has no transparency.
        backgrounds: A directory of images that show none of the objects. By default they are procedural.
        sam_model: The SAM checkpoint, which runs on `device`.

    Returns:
        The summary, or `None` in a process that finished before the others.
    """
    settings = settings or SceneSettings()
    object_images: Mapping[str, Sequence[Path | Image.Image]]
    if isinstance(objects, Mapping):
        if not objects or not all(objects.values()):
            raise InputError("Give at least one class, and at least one image of each.")
        object_images = objects
        objects_digest = _compute_pixel_digest(objects)
    else:
        paths_by_class = find_object_images(Path(objects))
        object_images = paths_by_class
        objects_digest = _compute_file_digest([path for paths in paths_by_class.values() for path in paths])
    background_paths = find_input_images(Path(backgrounds)) if backgrounds else []

    def load_paste_stage() -> RowTransform:
        segment = _create_lazy_segmenter(sam_model, device)
        cutouts = [
            [read_cutout(image, settings.size, segment) for image in group]
            for group in object_images.values()
        ]
        sampler = (
            create_background_sampler(background_paths, settings.size)
            if background_paths
            else draw_background
        )
        return functools.partial(_paste_rows, cutouts, settings, sampler)

    config = SynthesisConfig(
        command=SYNTHESIZE,
        count=count,
        seed=seed,
        shard_size=_SHARD_SIZE,
        stages=[SynthesisStage("pasting", load_paste_stage)],
        features=Features({**create_detection_features(list(object_images)), "seed": Value("int64")}),
        settings={
            "classes": [[name, len(group)] for name, group in object_images.items()],
            "objects": objects_digest,
            "backgrounds": _compute_file_digest(background_paths) if backgrounds else None,
            "sam_model": sam_model,
            **asdict(settings),
        },
        title="Pasted objects",
        description=_describe_dataset(sum(map(len, object_images.values())), len(background_paths), seed),
    )
    return run_synthesis(config, Path(out))


def _describe_dataset(cutout_count: int, background_count: int, seed: int) -> str:
    background = f"crops of {background_count:,} photos" if background_count else "drawn backgrounds"
    return (
        f"Synthetic scenes: {cutout_count:,} cut-outs and unlabelled distractors, pasted on {background} with seed "
        f"{seed}. Each box is computed from what stays visible of a cut-out's mask, which is the picture's "
        "own transparency or else model-made by SAM. The source pictures keep their licences."
    )


def _paste_rows(
    cutouts: Sequence[Sequence[Image.Image]],
    settings: SceneSettings,
    backgrounds: BackgroundSampler,
    rows: list[Row],
    _events: Counter[str],
) -> list[Row]:
    def paste_row(row: Row) -> Row:
        scene = compose_scene(cutouts, row["seed"], settings, backgrounds)
        cells = create_image_cells(scene.image, row["image_id"], quality=65 + row["seed"] % 31)
        return {**row, **cells, "objects": create_objects_cell(scene.boxes_xyxy, scene.labels)}

    with ThreadPoolExecutor(_get_thread_count()) as pool:
        return list(pool.map(paste_row, rows))


def _get_thread_count() -> int:
    return min(torch.get_num_threads(), _MAX_THREADS)


def _create_lazy_segmenter(model: str | None, device: Device | None) -> SegmentFunction:
    """Return a segmenter that loads SAM at its first use: most cut-outs never need it."""

    @functools.cache
    def load_segmenter() -> SegmentFunction:
        from cascade_hqp.proposals.proposer import SamProposer

        return SamProposer.from_preset("fast", model=model, device=device).segment_box

    return lambda image, box_xyxy: load_segmenter()(image, box_xyxy)


def _compute_file_digest(paths: Sequence[Path]) -> str:
    with ThreadPoolExecutor(_get_thread_count()) as pool:  # Report corrupt files before the run starts.
        list(pool.map(check_image, paths))
    return compute_content_digest(paths)[:16]


def _compute_pixel_digest(objects: Mapping[str, Sequence[Image.Image]]) -> str:
    digest = hashlib.sha256()
    for label, object_images in enumerate(objects.values()):
        for image in object_images:
            digest.update(f"{label} {image.size}".encode() + image.convert("RGBA").tobytes())
    return digest.hexdigest()[:16]
