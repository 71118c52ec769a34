import pytest

ROUND_TRIP = """
import random, sys, numpy
import modfs
from modfs import checkpoint
{setup}
checkpoint.save("memory://a/b", [value])
checkpoint.restore("memory://a/b", [value])
print("modfs.runtime" in sys.modules)
"""
PYTREE = """
import dataclasses, jax
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    first: object
    second: object
value = Pair(numpy.ones(2), 1)
"""
REFUSED = """
import sys, pytest
from modfs import checkpoint, errors
with pytest.raises(errors.InvalidArgument, match="not an array or a plain value"):
    checkpoint.save("memory://a/b", [object()])
checkpoint.save("memory://a/b", [1])
with pytest.raises(errors.Error, match="holds no state"):
    checkpoint.restore("memory://a/b", [object()])
print("modfs.runtime" in sys.modules)
"""
KINDS = """
import random, numpy
from modfs.checkpoint import ArrayKind

class Dice(ArrayKind):
    name = "dice"
    def owns(self, cls): return cls is random.Random
    def describe(self, dice): return "float64", ()
    def to_numpy(self, dice): return numpy.array(6.0)
    def from_numpy(self, array, device): return f"rolled {array}"

class Rival(Dice):
    def from_numpy(self, array, device): return "the rival's"
"""
SAVE_DICE = """
import random, sys, warnings
from modfs import checkpoint
assert "kinds" not in sys.modules
with warnings.catch_warnings(record=True) as seen:
    checkpoint.save("memory://a/b", [random.Random()])
print(*checkpoint.load("memory://a/b"), "modfs.runtime" in sys.modules)
print(*(warning.message for warning in seen))
"""


def install(directory, distribution, entry):
    (directory / "kinds.py").write_text(KINDS)
    (info := directory / f"{distribution}-1.dist-info").mkdir()
    (info / "entry_points.txt").write_text(f"[modfs.array_kinds]\n{entry}\n")


@pytest.mark.parametrize(
    "setup",
    ["value = random.Random(1)", "value = numpy.random.default_rng(1)", PYTREE],
    ids=["python", "numpy", "pytree"],
)
def test_a_value_that_is_no_array_does_not_import_the_runtime(run_python, setup):
    assert run_python(ROUND_TRIP.format(setup=setup)) == "False\n"


def test_a_refused_value_does_not_import_the_runtime(run_python):
    assert run_python(REFUSED) == "False\n"


def test_a_runtime_that_is_imported_after_a_save_has_its_tensors_saved(run_python):
    program = ROUND_TRIP.format(setup="value = random.Random(1)") + (
        "import modfs.runtime as rt\n"
        "checkpoint.save('memory://a/c', rt.tensor([1, 2]))\n"
        "print(type(checkpoint.load('memory://a/c')) is rt.Tensor)"
    )
    assert run_python(program) == "False\nTrue\n"


def test_an_installed_kind_is_imported_unasked_and_wins_over_a_generator(run_python, tmp_path):
    install(tmp_path, "acme", "dice = kinds:Dice")
    assert run_python(SAVE_DICE, cwd=tmp_path) == "rolled 6.0 False\n\n"


def test_of_two_installed_kinds_with_one_name_the_second_costs_a_warning(run_python, tmp_path):
    install(tmp_path, "acme", "dice = kinds:Dice")
    install(tmp_path, "zenith", "dice = kinds:Rival")
    loaded, warned = run_python(SAVE_DICE, cwd=tmp_path).splitlines()
    assert loaded == "rolled 6.0 False"
    assert "kinds:Rival is refused: the kind dice is taken by plugin kinds:Dice" in warned


def test_a_broken_installed_kind_costs_a_warning_and_harms_no_other(run_python, tmp_path):
    install(tmp_path, "acme", "broken = not_installed:Kind\ndice = kinds:Dice")
    loaded, warned = run_python(SAVE_DICE, cwd=tmp_path).splitlines()
    assert loaded == "rolled 6.0 False"
    assert warned.startswith("broken arrays are unavailable")
    assert "No module named 'not_installed'" in warned
