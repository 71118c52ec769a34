"""Write the checkpoints beside this file with real Orbax: `python make.py`."""

import os
import shutil
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

HERE = Path(__file__).resolve().parent


def state():
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("rows", "columns"))
    grid = jnp.arange(48.0).reshape(8, 6)
    return {
        "grid": jax.device_put(grid, jax.NamedSharding(mesh, jax.P("rows", "columns"))),
        "layers": [{"a/b": jnp.ones(2, jnp.bfloat16)}, None, {}, ()],
        "name": "tiny",
        "crumbs": jnp.ones(2, jnp.int2),
        "nibbles": jnp.array([1, -3], jnp.int4),
        "noise": np.frombuffer(np.random.default_rng(0).bytes(2048), "int64"),
        "step": 7,
    }


def layouts():
    for name in ("ocdbt-zarr2", "ocdbt-zarr3", "files-zarr2", "files-zarr3"):
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt="ocdbt" in name, use_zarr3="3" in name)
        tree = state()
        args = jax.tree.map(lambda _: ocp.SaveArgs(), tree)
        if "3" in name:
            args["noise"] = ocp.SaveArgs(chunk_byte_size=1024)
        ocp.Checkpointer(handler).save(HERE / name, args=ocp.args.PyTreeSave(tree, args))


def runs():
    with ocp.CheckpointManager(HERE / "run") as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step)}))
    with ocp.CheckpointManager(HERE / "items") as manager:
        items = ocp.args.Composite(
            config=ocp.args.JsonSave({"depth": 2}),
            state=ocp.args.StandardSave({"key": jax.random.key(3), "w": np.arange(3)}),
        )
        manager.save(5, args=items)


if __name__ == "__main__":
    for path in HERE.iterdir():
        if path.is_dir() and not path.name.startswith("old-"):
            shutil.rmtree(path)
    layouts()
    runs()
    for mark in HERE.rglob("commit_success.txt"):
        mark.write_text("")  # It would tell where it was written.
