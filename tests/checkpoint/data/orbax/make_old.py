"""Write the `old-` checkpoints beside this file with Orbax 0.4.4: `python make_old.py`."""

import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

HERE = Path(__file__).resolve().parent
STATE = {
    "name": "tiny",
    "pair": [np.zeros(2), None],
    "step": 7,
    "w": np.arange(48, dtype="float32").reshape(8, 6),
}

if __name__ == "__main__":
    for path in HERE.glob("old-*"):
        shutil.rmtree(path)
    bare = ocp.PyTreeCheckpointHandler(use_ocdbt=False, write_tree_metadata=False)
    ocp.Checkpointer(bare).save(HERE / "old-placeholders", STATE)
    small, large = ocp.SaveArgs(aggregate=True), ocp.SaveArgs()
    args = {"name": small, "pair": [small, small], "step": small, "w": large}
    ocp.PyTreeCheckpointer().save(HERE / "old-aggregated", STATE, save_args=args)
    ocp.CheckpointManager(HERE / "old-run", ocp.PyTreeCheckpointer()).save(3, STATE)
