"""Write the files beside this one with real Flax: `python make.py`."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import serialization

HERE = Path(__file__).parent

STATE = {
    "params": {
        "bias": jnp.ones(2, jnp.bfloat16),
        "kernel": np.arange(60, dtype="float32").reshape(3, 4, 5),
    },
    "layers": [np.array(True), np.zeros((0, 2), "int8")],
    "empty": {},
    "name": "tiny",
    "crumbs": jnp.ones(2, jnp.int2),
    "nibbles": jnp.array([1, -3], jnp.int4),
    "rate": np.float32(0.5),
    "values": [None, False, -1, -200, 1 << 40, 0.25, b"\xff"],
}

if __name__ == "__main__":
    (HERE / "state.msgpack").write_bytes(serialization.to_bytes(STATE))
    serialization.MAX_CHUNK_SIZE = 20
    (HERE / "chunked.msgpack").write_bytes(serialization.to_bytes(STATE))
