import numpy as np
import torch

from cascade_hqp.metrics.error_analysis import analyze_errors
from cascade_hqp.metrics.flattened import FlattenedResults
from cascade_hqp.structures.boxes import to_box_tensor
from cascade_hqp.structures.detections import Detections, GroundTruth


def create_boxes(*columns):
    return to_box_tensor([[100 * column, 0, 100 * column + 40, 40] for column in columns])


def test_error_analysis_matches_hand_calculation():
    # Cats are in columns 0 to 5; the last is difficult. Detections: 0 twice, 5, 1 as a dog, a dog on
    # background, and 2 with a low score.
    ground_truth = GroundTruth.from_arrays(
        create_boxes(0, 1, 2, 3, 4, 5), [0] * 6, difficult=[0, 0, 0, 0, 0, 1]
    )
    scores = torch.tensor([0.9, 0.8, 0.8, 0.7, 0.6, 0.1])
    results = FlattenedResults.from_images(
        [Detections(create_boxes(0, 0, 5, 1, 9, 2), scores, torch.tensor([0, 0, 0, 1, 1, 0]))], [ground_truth]
    )

    errors = analyze_errors(results, 2, 0.5, proposal_overlaps=np.array([0.9, 0.9, 0.9, 0.4, 0.9]))

    assert errors.true_positives.astype(int).tolist() == [1, 0, 0, 0, 0, 0]
    assert errors.false_positives.astype(int).tolist() == [0, 1, 0, 1, 1, 0]
    assert errors.false_negatives.astype(int).tolist() == [0, 1, 1, 1, 1, 0]
    assert errors.confusion.tolist() == [[1, 1, 3], [0, 0, 0], [1, 1, 0]]
    assert errors.miss_causes == {"no_proposal": 1, "wrong_class": 1, "low_score": 1, "no_box": 1}
    assert analyze_errors(results, 2, 0.5).miss_causes == {
        "no_proposal": None,
        "wrong_class": 1,
        "low_score": 1,
        "no_box": 2,
    }
