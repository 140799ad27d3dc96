"""Make a benchmark task, with a seeded `train` and `test` split, from all images of a dataset.

    python -m scripts.tools.split_task DATASET --out LARGE_TASKS/NAME

Roboflow names the copies of one image alike up to `.rf.`, and those stay in one split.
"""

import argparse
from itertools import chain
from pathlib import Path
from random import Random

from datasets import concatenate_datasets

import cascade_hqp as hqp
from cascade_hqp.core.batching import group_indices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--train", type=int, default=400, help="the most training images")
    parser.add_argument("--test", type=int, default=100, help="the number of test images")
    options = parser.parse_args()
    dataset = concatenate_datasets(list(hqp.load_detection_dataset(options.dataset).values()))
    groups = group_indices(Path(name).name.partition(".rf.")[0] for name in dataset["file_name"])
    Random(0).shuffle(groups)
    test_rows = [rows[0] for rows in groups[: options.test]]
    train_rows = list(chain.from_iterable(groups[options.test :]))[: options.train]
    splits = {"train": dataset.select(train_rows), "test": dataset.select(test_rows)}
    hqp.save_detection_dataset(splits, options.out, to="coco")


if __name__ == "__main__":
    main()
