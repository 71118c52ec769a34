"""What any release pickled comes back whole. A pickle names its modules, so those must stay."""

import pickle

import numpy as np
import pytest

import modfs
import modfs.runtime as rt
from modfs import checkpoint, errors
from tests.releases.record import CONTENT, FILE, records
from tests.releases.surface import CHECKOUT


@pytest.fixture
def unpickle(release):
    return lambda name: pickle.loads((release / "pickles" / f"{name}.pickle").read_bytes())


@pytest.fixture
def memory_file():
    modfs.write_bytes(f"memory://{FILE}", CONTENT)
    yield
    modfs.remove(f"memory://{FILE}")


def test_every_pickle_opens_in_a_process_that_has_imported_nothing_of_ours(release, run_python):
    # The open file is left out, since it needs its content.
    paths = [path for path in (release / "pickles").iterdir() if path.stem != "adapter-open-file"]
    program = "import pickle, sys; print(len([pickle.load(open(p, 'rb')) for p in sys.argv[1:]]))"
    assert int(run_python(program, *paths, cwd=CHECKOUT)) == len(paths)


@pytest.mark.parametrize("name", records())
def test_record_equals_one_made_today(unpickle, name):
    stored, made = unpickle(name), records()[name]
    assert stored == made
    assert repr(stored) == repr(made)  # Equality ignores the classes of nested tuples.
    assert type(stored) is type(made)


def test_errors_keep_their_classes_and_details(unpickle):
    stored = unpickle("errors")
    assert "NotFound" in stored
    for name, error in stored.items():
        made = getattr(errors, name)("it failed", "gs://bucket/a")
        assert type(error) is type(made)
        assert (str(error), error.uri, error.errno) == (str(made), made.uri, made.errno)


def test_per_rank_can_be_saved(unpickle, tmp_path):
    stored = unpickle("PerRank")
    assert type(stored) is checkpoint.PerRank
    checkpoint.save(tmp_path / "state", {"random": stored})
    target = {"random": checkpoint.PerRank({"seed": 0})}
    assert checkpoint.restore(tmp_path / "state", target)["random"].value == {"seed": 7}


def test_tensor_can_be_computed_with(unpickle):
    stored = unpickle("Tensor")
    assert type(stored) is rt.Tensor
    assert stored.dtype.name == "bfloat16"
    assert (stored + stored).numpy().tolist() == [[2, 4], [6, 8]]


def test_variable_keeps_its_name_and_can_be_updated(unpickle):
    stored = unpickle("Variable")
    assert (type(stored), stored.name) == (rt.Variable, "bias")
    stored.assign_add(stored)
    np.testing.assert_array_equal(stored.numpy(), np.float32([2, 4]), strict=True)


def test_op_can_be_called(unpickle):
    stored = unpickle("Op")
    assert (type(stored), stored.name, stored.examples) == (rt.Op, "Negate", [rt.Example([1.0])])
    assert stored(rt.tensor([1, -2])).numpy().tolist() == [-1, 2]


def test_file_adapter_reads(unpickle, tmp_path):
    (tmp_path / "a").write_bytes(CONTENT)
    assert unpickle("adapter-file").cat_file(str(tmp_path / "a")) == CONTENT


@pytest.mark.usefixtures("memory_file")
def test_memory_adapter_and_path_read(unpickle):
    assert unpickle("adapter-memory").cat_file(FILE) == CONTENT
    assert unpickle("UPath").read_bytes() == CONTENT


@pytest.mark.usefixtures("memory_file")
def test_open_file_reads_on_from_where_it_was(unpickle):
    with unpickle("adapter-open-file") as file:
        assert file.read() == CONTENT[7:]


def test_adapter_keeps_its_storage_options(unpickle, gs_root):
    stored = unpickle("adapter-options")
    assert stored.storage_options == {"timeout": 7}
    stored.pipe_file(f"{gs_root}/a", CONTENT)
    assert modfs.read_bytes(f"{gs_root}/a") == CONTENT


def test_adapter_keeps_what_configure_was_told(unpickle, gs_root, gcs_server):
    stored = unpickle("adapter-configured")
    modfs.write_bytes(f"{gs_root}/a", CONTENT)
    gcs_server.inject(503, match=gs_root.rpartition("/")[2])
    with pytest.raises(errors.Unavailable):  # It was told never to retry.
        stored.cat_file(f"{gs_root}/a")
    assert stored.cat_file(f"{gs_root}/a") == CONTENT
