"""The regression against plain kernel ridge regression in float64."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from cascade_hqp.model.network.heads import apply_box_deltas, compute_box_deltas
from cascade_hqp.model.network.kernel import compute_gaussian_kernel
from cascade_hqp.training.kernel_head.ridge import RIDGE_PENALTY, KernelRidge, RegressionRows

seeds = st.integers(0, 10_000)


def create_random_rows(count, generator):
    embeddings = torch.randn(count, 6, generator=generator).half()
    targets = 0.1 + torch.rand(count, 6, generator=generator)
    weights = 0.1 + torch.rand(count, generator=generator)
    return RegressionRows(embeddings, targets, weights)


def predict_reference(rows, points):
    embeddings = rows.embeddings.double()
    kernel = torch.exp(-(torch.cdist(embeddings, embeddings) ** 2) / 2)
    cross_kernel = torch.exp(-(torch.cdist(points.double(), embeddings) ** 2) / 2)
    penalty = (RIDGE_PENALTY / rows.weights.double()).diag()
    return cross_kernel @ torch.linalg.solve(kernel + penalty, rows.targets.double())


@given(seeds)
def test_matches_exact_weighted_regression_when_all_rows_are_centers(seed):
    generator = torch.Generator().manual_seed(seed)
    parts = [create_random_rows(count, generator) for count in (9, 5, 12)]
    points = torch.randn(7, 6, generator=generator)
    ridge = KernelRidge(list(zip((0, 1, None), parts, strict=True)), center_count=100)
    for excluded_folds, remaining_parts in (((), parts), ((1,), parts[::2]), ((0, 1), parts[2:])):
        actual = compute_gaussian_kernel(points, ridge.centers) @ ridge.solve_weights(excluded_folds).T
        torch.testing.assert_close(
            actual.double(),
            predict_reference(RegressionRows.concatenate(remaining_parts), points),
            atol=5e-3,
            rtol=0,
        )


def test_bounds_center_count_and_samples_rare_class():
    rows = create_random_rows(2000, torch.Generator().manual_seed(0))
    rows.targets[:, :2] = 0
    rows.targets[:300, 0] = 1
    rows.targets[-3:, 1] = 1
    centers = KernelRidge([(0, rows)], center_count=100).centers
    assert len(centers) == 100
    assert (torch.cdist(rows.embeddings[-3:].float(), centers).amin(1) < 1e-2).sum() >= 2


@given(seeds)
def test_box_deltas_round_trip(seed):
    first, second = 0.1 + torch.rand(2, 5, 4, generator=torch.Generator().manual_seed(seed)) / 2
    torch.testing.assert_close(apply_box_deltas(first, compute_box_deltas(first, second)), second)
