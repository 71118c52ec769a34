"""Write the checkpoints beside this file with real TensorFlow: `python make.py`."""

import os
import shutil
from pathlib import Path

import cramjam
import google_crc32c
import numpy as np
import tensorflow as tf

DTYPES = ["bool", "bfloat16", "complex64", "complex128", "float16", "float32", "float64"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
v1 = tf.compat.v1


def count(*shape, dtype="float32"):
    return np.arange(np.prod(shape)).reshape(shape).astype(tf.as_dtype(dtype).as_numpy_dtype)


def objects():
    """Two saves of every dtype, with a string and an iterator, whose state is a variant."""
    root = tf.train.Checkpoint(
        typed={dtype: tf.Variable(count(2, 3, dtype=dtype)) for dtype in DTYPES},
        step=tf.Variable(1, dtype=tf.int64),
        empty=tf.Variable(count(0, 3)),
        words=tf.Variable(["one", "two"]),
        iterator=iter(tf.data.Dataset.range(3)),
    )
    root.save("objects/ckpt")
    root.step.assign(2)
    root.save("objects/ckpt")


def sliced():
    """Partitioned variables, on two devices and so in two shards."""
    with tf.Graph().as_default():
        for device, (name, shape, axis) in enumerate([("rows", (300, 2), 0), ("cols", (4, 7), 1)]):
            with tf.device(f"/cpu:{device}"):
                split = v1.fixed_size_partitioner(3, axis)
                parts = list(v1.get_variable(f"layer/{name}", shape, partitioner=split))
                for part, value in zip(parts, np.array_split(count(*shape), 3, axis), strict=True):
                    v1.add_to_collection("fill", part.assign(value))
        v1.add_to_collection("fill", v1.Variable(7, name="global_step").initializer)
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(v1.get_collection("fill"))
            v1.train.Saver(sharded=True).save(session, "sliced/model.ckpt", write_meta_graph=False)


def sharded():
    """A variable that a limit on the size of shards cuts into slices."""
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=1000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(weight=tf.Variable(count(6, 100))).write("sharded/ckpt", options)


def blocks():
    """Names so long that the index outgrows one block of 256 KiB."""
    names = [f"{number:02}{'x' * 9000}" for number in range(32)]
    tensors = [tf.constant(number) for number in range(32)]
    tf.raw_ops.SaveV2(
        prefix="blocks/ckpt", tensor_names=names, shape_and_slices=[""] * 32, tensors=tensors
    )


def saved_model():
    module = tf.Module()
    module.weight = tf.Variable(count(2, 2))
    tf.saved_model.save(module, "saved_model")


def snappy():
    """An index whose blocks are compressed, as some builds wrote it. TensorFlow reads it back."""
    names = [f"layer{number:02}/kernel" for number in range(40)]
    tensors = [tf.fill([2], float(number)) for number in range(40)]
    tf.raw_ops.SaveV2(
        prefix="snappy/ckpt", tensor_names=names, shape_and_slices=[""] * 40, tensors=tensors
    )
    table, packed = Path("snappy/ckpt.index").read_bytes(), bytearray()

    def varint(number):
        return (
            bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
        )

    def append(block):
        body = bytes(cramjam.snappy.compress_raw(block)) + b"\1"
        crc, handle = google_crc32c.value(body), varint(len(packed)) + varint(len(body) - 1)
        packed.extend(
            body + ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(4, "little")
        )
        return handle

    end = table[-48] % 128 + table[-47] * 128 - 5  # The footer first says what follows the data.
    data, restarts = append(table[:end]), bytes([0, 0, 0, 0, 1, 0, 0, 0])
    footer = append(restarts) + append(bytes([0, 1, len(data)]) + b"z" + data + restarts)
    Path("snappy/ckpt.index").write_bytes(packed + footer.ljust(40, b"\0") + table[-8:])
    assert tf.train.load_variable("snappy/ckpt", names[7]).tolist() == [7, 7]


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    for make in objects, sliced, sharded, blocks, saved_model, snappy:
        shutil.rmtree(make.__name__, ignore_errors=True)
        os.mkdir(make.__name__)
        make()
