"""Random programs in every mode, against PyTorch. MODFS_TEST_SEEDS=1000 tries many more."""

import os

import numpy as np
import pytest

from modfs.errors import InvalidArgument
from tests.runtime import modes
from tests.runtime.differential.programs import Program
from tests.runtime.differential.steps import KINDS

SEEDS = range(int(os.environ.get("MODFS_TEST_SEEDS", "15")))


def assert_close(program, results, expected, mode="eager"):
    names = [*program.kinds, *["a gradient"] * len(program.fed_floats)]
    for name, result, wanted in zip(names, results, expected, strict=True):
        where = f"{name} in {mode}, of {program.kinds}"
        np.testing.assert_allclose(result, wanted, 1e-7, 1e-9, err_msg=where, strict=True)


def settled(program, results):
    """Whether a gradient that is not finite is infinite or NaN depends on its formula."""
    values, grads = results[: len(program.kinds)], results[len(program.kinds) :]
    return [*values, *(np.where(np.isfinite(grad), grad, np.nan) for grad in grads)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("edges", [False, True], ids=["ordinary", "edges"])
def test_every_mode_gives_pytorchs_values_and_gradients(edges, seed):
    program = Program(seed, edges)
    inputs = program.inputs.values()
    tried = [mode for mode in modes.MODES if mode is not modes.jit or seed % 10 == 4]  # It is slow.
    if program.error:
        for mode in tried:
            with pytest.raises(InvalidArgument, match=program.error):
                modes.run(mode, program.ours, *inputs)
        return
    expected = modes.run(modes.eager, program.ours, *inputs)
    assert_close(program, *(settled(program, side) for side in (expected, program.theirs())))
    for mode in tried:
        assert_close(program, modes.run(mode, program.ours, *inputs), expected, mode.__name__)


def test_the_seeds_reach_every_kind_of_step_and_of_error():
    programs = [Program(seed, edges) for seed in SEEDS for edges in (False, True)]
    reached = {name for program in programs if not program.error for name in program.kinds}
    assert reached == {kind.__name__ for kind in KINDS}
    assert len({program.error for program in programs} - {None}) == 3
