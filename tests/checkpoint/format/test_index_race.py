import numpy as np

from modfs import checkpoint
from modfs.errors import Changed
from modfs_conformance import faults


def test_an_index_that_is_replaced_while_it_is_read_is_read_again(root):
    checkpoint.save(root, {"w": np.ones(3)})
    with faults.inject(root, faults.Fail(at=1, error=Changed)) as calls:
        assert checkpoint.load(root)["w"].sum() == 3
    assert calls[0] == calls[1]
    assert calls[0].path.endswith(".index.json")
