import pytest
import torch
import torchmetrics
from torch import nn
from torchao import quantization

from modfs import checkpoint
from modfs.errors import InvalidArgument
from tests.checkpoint.support import restored

CONFIGS = [
    quantization.Int8WeightOnlyConfig,
    quantization.Int8DynamicActivationInt8WeightConfig,
    quantization.IntxWeightOnlyConfig,
    quantization.Float8WeightOnlyConfig,
]


def quantized(config, device="cpu"):
    model = nn.Sequential(nn.Linear(32, 32, device=device))
    quantization.quantize_(model, config())
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("config", CONFIGS)
def test_a_quantized_model_round_trips(tmp_path, config, device):
    old, new, x = quantized(config), quantized(config, device), torch.randn(32, 32)
    weight = new[0].weight
    restored(tmp_path, old, new)
    assert new[0].weight is weight
    assert new(x).equal(old(x))


def test_another_quantization_is_a_mismatch(tmp_path):
    with pytest.raises(InvalidArgument, match=r"retyped.*Int8Tensor.*Float8Tensor"):
        restored(tmp_path, quantized(CONFIGS[0]), quantized(CONFIGS[3]))


@pytest.mark.parametrize("is_persistent", [True, False])
def test_metrics_get_what_they_have_gathered(tmp_path, is_persistent):
    def make(is_persistent):
        kinds = torchmetrics.SpearmanCorrCoef, torchmetrics.MeanSquaredError, torchmetrics.R2Score
        metrics = torchmetrics.MetricCollection([kind() for kind in kinds])
        metrics.persistent(is_persistent)
        return nn.ModuleDict({"layer": nn.Linear(2, 2), "metrics": metrics})

    old, new = make(True), make(is_persistent)
    for size in 3, 5:
        old.metrics.update(torch.randn(size), torch.randn(size))
    checkpoint.save(tmp_path, old)
    assert checkpoint.compare(tmp_path, new).matches
    checkpoint.restore(tmp_path, new)
    for each in old, new:
        each.metrics.update(torch.arange(3.0), torch.ones(3))
    assert new.metrics.compute() == old.metrics.compute()
