"""Records a release: its public surface, a manager's run, and pickles.

Run `python -m tests.releases.record NAME` on the release's commit, and commit the new folder,
`tests/releases/NAME`. The tests find it. A folder that has been committed never changes.
"""

import pickle
import sys
import warnings
from pathlib import Path

import fsspec
import ml_dtypes
import numpy as np
from upath import UPath

import modfs
import modfs.runtime as rt
from modfs import abi, checkpoint, errors
from modfs_conformance import faults
from tests.releases import surface, user_op

RETENTION = {"keep_last": 2, "keep_every": 40, "keep_best": 1}
LOSSES = {10: 0.9, 20: 0.2, 30: 0.7, 40: 0.6, 50: 0.5, 60: 0.4}
FILE, CONTENT = "release/notes.txt", b"stored by a release"


def state_at(step):
    weight = np.arange(6, dtype=np.float32).reshape(2, 3) + step
    return {
        "model": {"weight": weight, "tied": weight, "bias": np.full(3, step, ml_dtypes.bfloat16)},
        "schedule": [step, (0.5, None), "cosine"],
    }


def write_run(directory):
    """Leave the steps 20 (the best), 40 (a multiple), 50, 60 (marked as damaged) and 70."""
    with checkpoint.Manager(directory, **RETENTION) as manager:
        for step, loss in LOSSES.items():
            manager.save(step, state_at(step), metric=loss)
    # Damage that keeps the size is found only by reading, so the mark is all that tells of it.
    (shard,) = (directory / "step-60").glob("*.safetensors")
    content = shard.read_bytes()
    shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with checkpoint.Manager(directory, **RETENTION) as manager:
        with warnings.catch_warnings(action="ignore"):
            manager.load_latest()
        manager.save_async(70, state_at(70))


def records():
    """Return values that compare by equality."""
    checksum = abi.Checksum("crc32c", "e3069283")
    stat = abi.FileStat(9, 1_700_000_000_000_000_000, False, 3, "gs://bucket/a", checksum)
    info = checkpoint.TensorInfo("weight", "float32", (2, 3), 24, "numpy", ("tied",))
    return {
        "Call": faults.Call("stat", "/a"),
        "Capability": abi.Capability.WRITE | abi.Capability.APPEND | abi.Capability.FORK_SAFE,
        "Code": errors.Code.DATA_LOSS,
        "Die": faults.Die(at=2, after=True),
        "Entry": abi.Entry("a", False, True, stat),
        "Example": rt.Example([1.0, 2.0], {"axis": 0}),
        "Fail": faults.Fail(at=3, error=errors.DataLoss, forever=True),
        "FileStat": stat,
        "Spec": rt.Spec(np.dtype("int64"), (2,), (None, 3)),
        "Summary": checkpoint.Summary("modfs 1", "0" * 32, {"weight": info}, {"a": 96}, 24, {}),
        "Verification": checkpoint.Verification(2, 30, "it has no checksums"),
        "WriteOptions": abi.WriteOptions(abi.WriteMode.CREATE, True, 9),
    }


def objects():
    """Return values of which each needs a test of its own."""
    modfs.makedirs("memory://release")
    modfs.write_bytes(f"memory://{FILE}", CONTENT)
    file = fsspec.filesystem("modfs+memory").open(FILE)
    file.seek(7)
    exported = [getattr(errors, name) for name in errors.__all__]
    kinds = [kind for kind in exported if isinstance(kind, type) and issubclass(kind, errors.Error)]
    return {
        "Op": user_op.NEGATE,
        "PerRank": checkpoint.PerRank({"seed": 7}),
        "Tensor": rt.tensor([[1, 2], [3, 4]], "bfloat16"),
        "UPath": UPath(f"modfs+memory://{FILE}"),
        "Variable": rt.Variable([1.0, 2.0], name="bias"),
        "adapter-file": fsspec.filesystem("modfs+file"),
        "adapter-memory": fsspec.filesystem("modfs+memory"),
        "adapter-open-file": file,
        "adapter-options": fsspec.filesystem("modfs+gs", timeout=7),
        "errors": {kind.__name__: kind("it failed", "gs://bucket/a") for kind in kinds},
    }


def write_pickles(directory):
    directory.mkdir()
    for name, value in (records() | objects()).items():
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(value))
    # An adapter also carries what `configure` was told.
    modfs.configure("gs://", retry_deadline=0)
    configured = pickle.dumps(fsspec.filesystem("modfs+gs"))
    (directory / "adapter-configured.pickle").write_bytes(configured)


def main(name):
    folder = Path(__file__).parent / name
    folder.mkdir()
    write_run(folder / "run")
    write_pickles(folder / "pickles")
    # Last, because it imports Dask, which changes how every exception is pickled.
    (folder / "surface.json").write_text(surface.as_text(surface.describe()))


if __name__ == "__main__":
    main(*sys.argv[1:])
