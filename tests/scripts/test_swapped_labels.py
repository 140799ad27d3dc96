from random import Random

import numpy as np

from cascade_hqp.data.formats.project import BoxLabel
from cascade_hqp.metrics.box_classifier import pack_box_embeddings
from scripts.benchmarks.swapped_labels import run_trial


def test_counts_the_planted_swaps_of_separable_classes():
    boxes = [BoxLabel(id=str(index), xyxy=(0, 0, 10, 10), category=index + 1) for index in range(3)]
    ground_truth = {f"{index}.png": boxes for index in range(16)}
    embeddings = dict.fromkeys(ground_truth, pack_box_embeddings(np.eye(3), np.eye(3), np.zeros((3, 2))))

    counts = run_trial(ground_truth, embeddings, Random(0))

    assert counts == {"swapped": 2, "swapped_found": 2, "right": 12, "right_flagged": 0}
