"""Random trees and random damage. The seeds are fixed, so a failure repeats."""

import io
import json
import pathlib
import tracemalloc
import uuid
from argparse import Namespace
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import modfs
from modfs import checkpoint
from modfs.dtypes import RUNTIME_DTYPES
from modfs.errors import DataLoss, InvalidArgument, NotFound, Unimplemented
from tests.checkpoint.support import INDEX, assert_same, flip, random_array, rewrite_index, shards

DATA = pathlib.Path(__file__).parents[1] / "data"
FIXTURES = sorted(DATA.glob("format-*"))
MAX_MEMORY = 16 << 20  # The files are a few kilobytes, and a read takes a scratch buffer.

seeded = partial(settings, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

texts = st.text(st.sampled_from('ab0/~."\\\0\né\ud800😀'), max_size=4)
keys = texts | st.integers() | st.sampled_from([0, "0", "__metadata__", "_metadata", "a~1", 9**400])
layouts = st.sampled_from(
    [np.asarray, np.transpose, lambda array: np.asarray(np.flip(array)), np.atleast_2d]
)
arrays = st.builds(
    lambda layout, shape, dtype, seed: layout(random_array(shape, dtype, seed)),
    layouts,
    st.lists(st.integers(0, 4), max_size=3).map(tuple),
    st.sampled_from(list(RUNTIME_DTYPES.values())),
    st.integers(0, 9),
)
numpy_scalars = st.sampled_from(list(RUNTIME_DTYPES.values())).map(
    lambda it: random_array((), it)[()]
)
plain = st.none() | st.booleans() | st.integers() | st.floats() | texts | st.binary(max_size=4)
zones = st.none() | st.timezones()
hashables = plain | st.dates() | st.timedeltas() | st.builds(pathlib.Path, texts)
ordinary = st.one_of(
    hashables,
    st.complex_numbers(),
    st.datetimes(timezones=zones),
    st.times(timezones=zones),
    st.sets(st.integers() | texts | st.frozensets(st.dates(), max_size=2), max_size=3),
)
trees = st.recursive(
    st.one_of(arrays, st.shared(arrays, key="tied"), ordinary | numpy_scalars),
    lambda inner: (
        st.dictionaries(keys | st.tuples(keys, st.dates()), inner, max_size=4)
        | st.builds(deque, st.lists(inner, max_size=4), st.sampled_from([None, 0, 3]))
        | st.builds(Namespace, a=inner)
        | st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
    ),
    max_leaves=12,
)

numbers = st.integers(-2, 9) | st.sampled_from([1 << n for n in (20, 28, 31, 40, 62, 63, 64, 2000)])
words = st.one_of(
    st.sampled_from(["dict", "keys", "list", "tuple", "ranks", "metadata", "__metadata__"]),
    st.sampled_from(["int", "float", "str", "bytes", "scalar", "dtype", "shape", "data_offsets"]),
    st.sampled_from(["set", "frozenset", "deque", "maxlen", "namespace", "class", "Namespace"]),
    st.sampled_from(["path", "PosixPath", "complex", "torch_dtype", "torch_device", "timedelta"]),
    st.sampled_from(["date", "time", "datetime", "fold", "offset", "zone", "name", "2024-01-01"]),
    st.sampled_from(["numpy", "float32", "complex128", "F32", "BF16", "F4", "00", "ff"]),
    st.sampled_from(["..", "../x", "/x", "a//b"]),
)
json_values = st.recursive(
    st.one_of(numbers, words, texts, st.none() | st.booleans() | st.floats()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)

FLAT = {"a": np.arange(6, dtype="f4").reshape(2, 3), "b": np.ones(3, "i1"), "c": np.ones((0, 2))}


@contextmanager
def directory(copy_of=None):
    authority = f"memory://{uuid.uuid4().hex}/"
    if copy_of:
        modfs.copytree(copy_of, authority + "root")
    else:
        modfs.makedirs(authority + "root")
    try:
        yield authority + "root"
    finally:
        modfs.rmtree(authority)


def slots(node):
    """Yield each container of a JSON document with each of its keys."""
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


def mutate(data, document):
    """Replace, drop, repeat or transplant a few values, but leave an index's checksum in place."""
    for _ in range(data.draw(st.integers(1, 3))):
        choices = [slot for slot in slots(document) if slot[1] not in ("modfs", "checksum")]
        if not choices:
            return
        rng = data.draw(st.randoms(use_true_random=True))  # Hypothesis favours the first places.
        parent, key = rng.choice(choices)
        change = rng.choice(["replace", "replace", "drop", "repeat", "transplant"])
        if change == "drop":
            del parent[key]
        elif change == "replace":
            parent[key] = data.draw(numbers if type(parent[key]) is int else json_values)
        elif change == "repeat" and isinstance(parent, list):
            parent.insert(key, parent[key])
        else:
            donor, place = rng.choice(choices)
            parent[key] = json.loads(json.dumps(donor[place]))


def assert_read_or_refused_by_name(uri):
    """Any other exception escapes, `Internal` and `ResourceExhausted` among them."""
    load = partial(checkpoint.load, framework="numpy")
    calls = [
        load,
        partial(load, verify=False),
        partial(load, keys="a"),
        checkpoint.inspect,
        partial(checkpoint.inspect, verify=False),
        checkpoint.verify,
    ]
    tracemalloc.start()
    try:
        for call in calls:
            with suppress(DataLoss, InvalidArgument, NotFound, Unimplemented):
                call(uri)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < MAX_MEMORY


@seeded(max_examples=100)
@given(trees)
def test_any_tree_survives_saving_and_converting(state):
    with directory() as first, directory() as second:
        checkpoint.save(first, state)
        assert_same(checkpoint.load(first), state)
        checkpoint.convert(first, second)
        assert_same(checkpoint.load(second), state)
        stored = checkpoint.inspect(first).tensors
        assert checkpoint.verify(first) == (
            len(stored),
            sum(t.nbytes for t in stored.values()),
            None,
        )
        headers = [safetensors.deserialize(modfs.read_bytes(shard)) for shard in shards(first)]
        assert sorted(name for header in headers for name, _ in header) == sorted(stored)


@seeded(max_examples=100)
@given(trees, st.randoms(use_true_random=True))
def test_any_changed_byte_of_any_tree_is_data_loss(state, rng):
    with directory() as root:
        checkpoint.save(root, state)
        victim = rng.choice([f"{root}/{INDEX}", *shards(root)])
        flip(victim, rng.randrange(modfs.stat(victim).size), rng.randrange(1, 256))
        for call in checkpoint.load, checkpoint.verify:
            with pytest.raises(DataLoss):
                call(root)
        assert_read_or_refused_by_name(root)


@seeded(max_examples=300)
@given(st.sampled_from(FIXTURES), st.data())
def test_a_mutated_index_with_a_good_checksum_is_read_or_refused_by_name(fixture, data):
    with directory(copy_of=fixture) as root:
        rewrite_index(root, partial(mutate, data))
        assert_read_or_refused_by_name(root)


@seeded(max_examples=150)
@given(st.data())
def test_a_mutated_safetensors_header_is_read_or_refused_by_name(data):
    original = safetensors.numpy.save(FLAT, {"format": "np"})
    end = 8 + int.from_bytes(original[:8], "little")
    header = json.loads(original[8:end])
    mutate(data, header)
    text = json.dumps(header).encode()
    with directory() as root:
        mutated = len(text).to_bytes(8, "little") + text + original[end:]
        modfs.write_bytes(f"{root}/model.safetensors", mutated)
        assert_read_or_refused_by_name(root)


@seeded(max_examples=150)
@given(st.randoms(use_true_random=True), st.binary(max_size=9), st.integers(0, 9))
def test_a_spliced_safetensors_file_is_read_or_refused_by_name(rng, inserted, dropped):
    content = bytearray(safetensors.numpy.save(FLAT))
    start = rng.randrange(rng.choice([10, len(content)]))
    content[start : start + dropped] = inserted
    with directory() as root:
        modfs.write_bytes(f"{root}/model.safetensors", content)
        assert_read_or_refused_by_name(root)


@seeded(max_examples=100)
@given(st.data())
def test_a_mutated_index_of_another_tool_is_read_or_refused_by_name(data):
    document = {"metadata": {"total_size": 27}, "weight_map": dict.fromkeys(FLAT, "0.safetensors")}
    mutate(data, document)
    with directory() as root:
        modfs.write_bytes(f"{root}/0.safetensors", safetensors.numpy.save(FLAT))
        modfs.write_bytes(f"{root}/{INDEX}", json.dumps(document).encode())
        assert_read_or_refused_by_name(root)


@seeded(max_examples=40)
@given(st.randoms(use_true_random=True))
def test_a_changed_byte_of_a_torch_save_file_is_harmless_or_refused_by_name(rng):
    content = io.BytesIO()
    torch.save({name: torch.from_numpy(array) for name, array in FLAT.items()}, content)
    with directory() as root:
        uri = f"{root}/model.pt"
        modfs.write_bytes(uri, content.getvalue())
        flip(uri, rng.randrange(content.tell()), rng.randrange(1, 256))
        with suppress(DataLoss, InvalidArgument, Unimplemented):
            assert_same(checkpoint.load(uri, framework="numpy"), FLAT)


@pytest.mark.filterwarnings("ignore:.*skipped:RuntimeWarning")
@seeded(max_examples=60)
@given(st.sampled_from(["sharded/ckpt", "sliced/model.ckpt"]), st.randoms(use_true_random=True))
def test_a_changed_byte_of_a_tensorflow_index_is_read_or_refused_by_name(prefix, rng):
    prefix = DATA / "tensorflow" / prefix
    with directory(copy_of=prefix.parent) as root:
        victim = f"{root}/{prefix.name}.index"
        flip(victim, rng.randrange(modfs.stat(victim).size), rng.randrange(1, 256))
        assert_read_or_refused_by_name(f"{root}/{prefix.name}")
