import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cascade_hqp.core import linear
from cascade_hqp.core.linear import apply_linear, convert_linear_layers


def create_plain_and_converted():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 5, bias=False))
    converted = copy.deepcopy(plain)
    convert_linear_layers(converted)
    return plain, converted


@pytest.mark.parametrize("activation", ["none", "gelu"])
@pytest.mark.parametrize("shape", [(300, 24), (2, 10, 15, 24), (3, 24), (24,), (0, 24)])
def test_matches_float64_for_strided_inputs(shape, activation):
    torch.manual_seed(0)
    values = torch.randn(*shape, 2)[..., 0]
    weight = torch.randn(24, 40).T
    bias = torch.randn(40, 2)[:, 0]
    expected = values.double() @ weight.double().T + bias
    expected = F.gelu(expected) if activation == "gelu" else expected
    torch.testing.assert_close(apply_linear(values, weight, bias, activation), expected.float())


@pytest.mark.skipif(not linear._HAS_ONEDNN, reason="PyTorch has no oneDNN for this CPU.")
@torch.no_grad()
def test_inference_uses_onednn_and_follows_weight_updates(monkeypatch):
    plain, converted = create_plain_and_converted()
    values = torch.randn(300, 24)
    converted(values)
    for model in (plain, converted):
        model[0].weight.data += 1
    expected = plain(values)
    monkeypatch.setattr(F, "linear", None)
    torch.testing.assert_close(converted(values), expected)


def test_gradients_autocast_and_serialization_are_unchanged():
    plain, converted = create_plain_and_converted()
    converted = pickle.loads(pickle.dumps(converted))
    values = torch.randn(300, 24)
    torch.testing.assert_close(converted.state_dict(), plain.state_dict())
    for model in (plain, converted):
        model(values).square().sum().backward()
    assert torch.equal(converted[0].weight.grad, plain[0].weight.grad)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(converted(values), plain(values))


@torch.no_grad()
def test_export_traces_the_standard_operator():
    _, converted = create_plain_and_converted()
    graph = torch.export.export(converted, (torch.randn(300, 24),)).graph
    assert [node.target for node in graph.nodes].count(torch.ops.aten.linear.default) == 2
