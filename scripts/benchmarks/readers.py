"""Time and peak memory of each dataset reader, beside supervision's and pycocotools'.

    python -m scripts.benchmarks.readers coco/annotations/instances_val2017.json

The COCO file's images are repeated, as links, up to each size, and labelled in every format.
Every figure comes from a fresh process, after its imports. A baseline that is not installed is skipped.
"""

import argparse
import importlib
import importlib.util
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

HQP_READER = "cascade_hqp.data.loading"
READERS = {
    "coco": [HQP_READER, "supervision", "pycocotools.coco"],
    "voc": [HQP_READER, "supervision"],
    "yolo": [HQP_READER, "supervision"],
    "parquet": [HQP_READER, "datasets"],
}
# Parquet embeds its images, so links can't stand in for them, and supervision's VOC reader decodes each one.
SMALL_ONLY = {("parquet", HQP_READER), ("parquet", "datasets"), ("voc", "supervision")}
SMALL_IMAGE_COUNT = 2000


def write_datasets(annotations: Path, count: int, directory: Path) -> None:
    """Write `count` images' worth of labels in each format, in one directory per format."""
    from cascade_hqp.data.loading import load_detection_dataset
    from cascade_hqp.data.writers import save_detection_dataset

    dataset = next(iter(load_detection_dataset(annotations).values()))
    for dataset_format in ("voc", "yolo"):
        save_detection_dataset(dataset, directory / "seed" / dataset_format, to=dataset_format)
    if count <= SMALL_IMAGE_COUNT:
        save_detection_dataset(dataset.select(np.arange(count) % len(dataset)), directory / "parquet")

    document = json.loads(annotations.read_bytes())
    annotations_by_image: dict[int, list[dict[str, object]]] = {}
    for annotation in document["annotations"]:
        annotations_by_image.setdefault(annotation["image_id"], []).append(annotation)
    for name in ("coco/images", "voc/images", "voc/xml", "yolo/images", "yolo/labels"):
        (directory / name).mkdir(parents=True)
    images = []
    objects = []
    for index, image in zip(range(count), itertools.cycle(document["images"])):
        source_name = Path(image["file_name"])
        stem = f"{index:06d}"
        images.append(image | {"id": index, "file_name": f"{stem}{source_name.suffix}"})
        objects += [entry | {"image_id": index} for entry in annotations_by_image.get(image["id"], [])]
        for dataset_format in ("coco", "voc", "yolo"):
            os.link(
                directory / "seed/voc/JPEGImages" / source_name.name,
                directory / dataset_format / "images" / f"{stem}{source_name.suffix}",
            )
        shutil.copyfile(
            directory / f"seed/voc/Annotations/{source_name.stem}.xml", directory / f"voc/xml/{stem}.xml"
        )
        shutil.copyfile(
            directory / f"seed/yolo/labels/train/{source_name.stem}.txt",
            directory / f"yolo/labels/{stem}.txt",
        )
    objects = [entry | {"id": index} for index, entry in enumerate(objects, start=1)]
    (directory / "coco/labels.json").write_text(
        json.dumps(document | {"images": images, "annotations": objects})
    )
    # supervision rasterises every outline that it finds, so it gets a file of boxes alone.
    objects = [entry | {"segmentation": []} for entry in objects]
    (directory / "boxes.json").write_text(json.dumps(document | {"images": images, "annotations": objects}))
    config = (directory / "seed/yolo/data.yaml").read_text(encoding="utf-8")
    (directory / "yolo/data.yaml").write_text(config.replace("images/train", "images"), encoding="utf-8")


def measure_reader(reader: str, dataset_format: str, directory: Path) -> tuple[float, float, float]:
    """Return the wall and CPU seconds of one load, and how far it raised the peak memory, in MiB."""
    module = importlib.import_module(reader)
    images, labels = str(directory / "images"), str(directory / "labels.json")
    memory = get_peak_memory()
    wall = time.perf_counter()
    cpu = time.process_time()
    if reader == HQP_READER:
        module.load_detection_dataset(directory)
    elif reader == "datasets":
        module.load_dataset(str(directory))
    elif reader == "pycocotools.coco":
        module.COCO(labels)
    elif dataset_format == "coco":
        module.DetectionDataset.from_coco(images, str(directory.parent / "boxes.json"))
    elif dataset_format == "voc":
        module.DetectionDataset.from_pascal_voc(images, str(directory / "xml"))
    else:
        module.DetectionDataset.from_yolo(images, str(directory / "labels"), str(directory / "data.yaml"))
    return time.perf_counter() - wall, time.process_time() - cpu, get_peak_memory() - memory


def get_peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def list_cases(count: int, *, with_baselines: bool) -> list[tuple[str, str]]:
    return [
        (dataset_format, reader)
        for dataset_format, readers in READERS.items()
        for reader in (readers if with_baselines else [HQP_READER])
        if importlib.util.find_spec(reader.partition(".")[0])
        and (count <= SMALL_IMAGE_COUNT or (dataset_format, reader) not in SMALL_ONLY)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("annotations", type=Path, help="a COCO JSON file whose images can be found")
    parser.add_argument("--images", type=int, nargs="+", default=[SMALL_IMAGE_COUNT, 120_000])
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()

    table = ["| Format | Images | Reader | Seconds | CPU seconds | Peak MiB |", "|---|--:|---|--:|--:|--:|"]
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        os.environ.update(HF_HOME=f"{temporary_directory}/cache", HF_HUB_OFFLINE="1")
        for count in args.images:
            directory = Path(temporary_directory, str(count))
            pool.submit(write_datasets, args.annotations, count, directory).result()
            for dataset_format, reader in list_cases(count, with_baselines=not args.no_peers):
                wall, cpu, memory = pool.submit(
                    measure_reader, reader, dataset_format, directory / dataset_format
                ).result()
                name = reader.partition(".")[0]
                table.append(
                    f"| {dataset_format} | {count:,} | {name} | {wall:.2f} | {cpu:.2f} | {memory:.0f} |"
                )
            shutil.rmtree(directory)
    print("\n".join(table))


if __name__ == "__main__":
    main()
