import pytest
import torch
from omegaconf import OmegaConf

from modfs import checkpoint


def test_weights_come_out_from_beside_an_omegaconf_tree(tmp_path):
    config = OmegaConf.create({"lr": 0.1, "layers": [1, {"width": "${lr}"}]})
    state = {"model": {"w": torch.arange(3)}, "cfg": config, "layers": config.layers}
    torch.save(state, tmp_path / "a.pt")
    with pytest.warns(RuntimeWarning, match=r"skipped cfg \(a omegaconf.*DictConfig\), layers"):
        loaded = checkpoint.load(tmp_path / "a.pt")
    torch.testing.assert_close(loaded, {"model": state["model"]})
