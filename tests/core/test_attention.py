import pytest
import torch
from torch.nn import functional as F

from cascade_hqp.core.attention import compute_attention


@pytest.mark.parametrize("queries", [5, 1100])
@pytest.mark.parametrize("masked", [False, True])
def test_matches_fused_kernel_with_larger_key_dimension(masked, queries):
    torch.manual_seed(0)
    query, key, value = torch.randn(2, 3, queries, 12), torch.randn(2, 3, 7, 12), torch.randn(2, 3, 7, 4)
    visible = torch.ones(2, 1, queries, 7).tril().bool() if masked else None
    expected = F.scaled_dot_product_attention(query, key, value, visible, scale=0.3)
    torch.testing.assert_close(compute_attention(query, key, value, 0.3, visible), expected)
    # The path for accelerators, which the meta device follows too.
    assert compute_attention(query.to("meta"), key.to("meta"), value.to("meta"), 0.3).shape == expected.shape
