import json

import numpy as np
import supervision as sv
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco

from cascade_hqp.structures.masks import Masks


@given(st.integers(0, 10_000), st.sampled_from([0, 0.5, 0.9, 1]), st.booleans())
def test_all_encodings_equal_dense_mask(seed, density, covers_image):
    rng = np.random.default_rng(seed)
    (left, right), (top, bottom) = (
        (0, length) if covers_image else sorted(rng.choice(length + 1, 2, replace=False).tolist())
        for length in (7, 4)
    )
    crop, dense = rng.random((bottom - top, right - left)) < density, np.zeros((4, 7), dtype=bool)
    dense[top:bottom, left:right] = crop

    masks = Masks.from_crops((7, 4), [(crop, (left, top))])

    assert [mask.tolist() for mask in masks] == [dense.tolist()]
    assert masks.areas == [dense.sum()]
    counts = coco.encode(np.asfortranarray(dense, dtype=np.uint8))["counts"].decode()
    assert json.loads(json.dumps(masks.to_coco())) == [{"size": [4, 7], "counts": counts}]
    assert masks.to_supervision().to_dense().tolist() == [dense.tolist()]


def test_masks_support_slices_indices_and_flags():
    masks = Masks.from_crops((7, 4), [(np.ones((1, width), dtype=bool), (0, 0)) for width in (1, 2, 3)])
    indices = slice(1, None), torch.tensor([2]), torch.tensor([True, False, True])
    assert [masks[index].areas for index in indices] == [[2, 3], [3], [1, 3]]
    assert masks[-1].sum() == masks[torch.tensor(2)].sum() == 3


def test_empty_masks_convert_to_supervision():
    assert len(sv.Detections(np.empty((0, 4)), mask=Masks.from_crops((7, 4), []).to_supervision())) == 0
