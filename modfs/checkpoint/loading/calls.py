"""The calls that read a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self, cast

import numpy as np

from modfs.checkpoint.format.limits import MAX_SPELT_TIE, MAX_SPELT_TIES
from modfs.checkpoint.format.names import Place, PlaceNames
from modfs.checkpoint.format.selection import key_names, places, select, select_rank, tensors_in
from modfs.checkpoint.format.tensors import JAX_KEY_PREFIX, StoredTensor
from modfs.checkpoint.format.tree import fill
from modfs.checkpoint.frameworks.lookup import kind_named, team_for
from modfs.checkpoint.loading.allocation import allocate
from modfs.checkpoint.loading.batches import BatchedRead, read_in_batches
from modfs.checkpoint.protocols.kinds import ArrayKind
from modfs.checkpoint.sources import ReadTarget, Source, whole_targets, with_source
from modfs.dtypes import Array
from modfs.errors import Changed, ResourceExhausted
from modfs.files.location import locate
from modfs.files.progress import Meter, Progress
from modfs.uri import URILike


class TensorInfo(NamedTuple):
    """One stored tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    kind: str
    """What it loads as, such as `numpy` or `torch`."""
    tied: tuple[str, ...]
    """The other places in the tree that hold it.

    Where a checkpoint's ties have many megabytes of very long names, this is a sequence that spells
    each as it is read. It equals the tuple, and is pickled as one.
    """


class _SummaryFields(NamedTuple):
    format: str
    """`modfs 1`, `modfs 2`, or another tool's format, such as `safetensors` or `orbax`."""
    save_id: str | None
    tensors: dict[str, TensorInfo]
    shards: dict[str, int]
    """The name and size of each file that holds tensors."""
    nbytes: int
    """Of the tensors, counting tied ones once."""
    skipped: dict[str, str]
    """The entries of another tool's file that do not load, and what each is."""


class Summary(_SummaryFields):
    """What a checkpoint holds. It unpacks into its six fields, of which `metadata` is not one."""

    @property
    def metadata(self) -> dict[str, str]:
        """What safetensors calls `__metadata__`, which `convert` carries into a checkpoint."""
        return dict(vars(self).get("_metadata", {}))

    def _with_metadata(self, metadata: Mapping[str, str]) -> Self:
        if metadata:
            vars(self)["_metadata"] = dict(metadata)
        return self

    def _replace(self, /, **changes: Any) -> Self:
        return super()._replace(**changes)._with_metadata(self.metadata)

    __replace__ = _replace

    def __repr__(self) -> str:
        more = f", metadata={self.metadata!r}" if self.metadata else ""
        return f"{super().__repr__()[:-1]}{more})"


class Verification(NamedTuple):
    """What `verify` read without finding damage."""

    tensors: int
    nbytes: int
    unchecked: str | None
    """What could not be checked, and why. None if every byte was."""


def load(
    uri: URILike,
    *,
    keys: str | Iterable[str] | None = None,
    framework: str | None = None,
    device: Any = None,
    verify: bool = True,
    mmap: bool = False,
    group: Any = None,
    progress: Progress | None = None,
) -> Any:
    """Return the state in a checkpoint: ours, or one in another tool's format.

    Args:
        uri: A checkpoint's directory, or another tool's file or directory.
        keys: The tensors or subtrees to read, by names such as `optimizer/state/0`. They keep
            their places in the result.
        framework: The kind of array to return, such as `numpy`, `torch` or `jax`. By default each
            comes back as the kind that it was saved from.
        device: Where to put the arrays, in the framework's own terms. By default, on the host.
        verify: Whether to compare what is read with its checksums.
        mmap: Whether to map the files, copy-on-write, instead of reading them.
        group: A process group or `"jax"`. Each rank gets whole tensors and its own `PerRank`
            values, and all succeed or fail together.
        progress: Called with the bytes done and the bytes in all, from any thread. An exception
            from it cancels the call.

    Raises:
        NotFound: There is no checkpoint, or it lacks one of `keys`.
        DataLoss: The checkpoint is damaged or incomplete. The message names the file.
        InvalidArgument: Several files could be meant, `keys` are not names, or the framework
            cannot use the device.
        Unimplemented: The format is newer than this modfs, the framework is not installed, or the
            store cannot map files.
        ResourceExhausted: The state does not fit in memory.
        Changed: The checkpoint was overwritten so often that no read could finish, or the ranks
            read different saves.
    """
    team = team_for(group)
    location, names = team.together(lambda: (place := locate(uri), key_names(keys, place.uri)))

    def read(source: Source) -> tuple[Any, str | None]:
        skeleton, tensors = source.skeleton, source.tensors
        if names is not None:
            skeleton = select(skeleton, names, location.uri)
        if group is not None:
            skeleton = select_rank(skeleton, team.rank, team.size, location.uri)
        if skeleton is not source.skeleton:
            tensors = tensors_in(skeleton)
        kinds = {name: _kind_to_load(name, framework) for name in {t.spec.kind for t in tensors}}
        if device is not None:
            for kind in kinds.values():  # A bad device is better met before the reading.
                _plain(kind).from_numpy(np.empty(0, np.float32), device)
        source.prepare(tensors)
        source.readers = team.size
        arrays: dict[StoredTensor, Any] = {}

        def place(tensor: StoredTensor, array: Array) -> None:
            arrays[tensor] = kinds[tensor.spec.kind].from_numpy(array, device)

        with Meter(progress, _nbytes(tensors)) as meter:
            if device is None or mmap:
                arrays = {
                    tensor: kinds[tensor.spec.kind].from_numpy(array, device)
                    for tensor, array in _read_arrays(source, tensors, mmap, meter)
                }
            else:
                read_in_batches(source, [BatchedRead(t, partial(place, t)) for t in tensors], meter)
        return fill(skeleton, arrays.__getitem__), source.save_id

    def read_alone() -> tuple[Any, str | None]:
        try:
            return with_source(location, read, verify=verify, keys=names)
        except MemoryError as error:
            raise ResourceExhausted(
                f"the state does not fit in memory: {error}", location.uri
            ) from None

    state, save_id = team.together(read_alone)
    if not team.is_unanimous(save_id):
        raise Changed("the ranks read different saves", location.uri)
    return state


def _kind_to_load(saved: str, framework: str | None) -> ArrayKind:
    stays_a_key = framework == "jax" and saved.startswith(JAX_KEY_PREFIX)
    return kind_named(saved if stays_a_key else framework or saved)


def _plain(kind: ArrayKind) -> ArrayKind:
    return kind_named("jax") if kind.name.startswith(JAX_KEY_PREFIX) else kind


def _read_arrays(
    source: Source, tensors: Sequence[StoredTensor], mmap: bool, meter: Meter
) -> Iterable[tuple[StoredTensor, Array]]:
    mapped = source.map(tensors, meter) if mmap else {}
    rest = [tensor for tensor in tensors if tensor not in mapped]
    arrays = allocate(rest)
    source.read(whole_targets(rest, arrays), meter)
    return chain(mapped.items(), zip(rest, arrays, strict=True))


def inspect(uri: URILike, *, verify: bool = True) -> Summary:
    """Describe a checkpoint without reading its tensors.

    Args:
        uri: Anything that `load` reads.
        verify: Whether to check the index, and the size and header of each shard.

    Raises:
        NotFound: There is no checkpoint.
        DataLoss: What was checked is damaged or missing.
        InvalidArgument: Several files could be meant.
        Unimplemented: The format is newer than this modfs.
    """

    def summarize(source: Source) -> Summary:
        if verify:
            source.prepare(source.tensors)
        ties, tensors = _ties(source.skeleton), {}
        for tensor, tied in ties.items():
            kind, dtype, shape, nbytes = tensor.spec
            tensors[tensor.name] = TensorInfo(tensor.name, dtype, shape, nbytes, kind, tied)
        size, skipped = _nbytes(ties), dict(source.skipped)
        summary = Summary(source.format, source.save_id, tensors, source.files, size, skipped)
        return summary._with_metadata(source.metadata)

    return with_source(locate(uri), summarize, verify=verify, warns=False)


def _ties(skeleton: Any) -> dict[StoredTensor, tuple[str, ...]]:
    """Return each tensor, with the names of its places after the first."""
    ties: dict[StoredTensor, list[Place]] = {}
    room = MAX_SPELT_TIES
    for place, tensor in places(skeleton):
        if tensor in ties:
            ties[tensor].append(place)
            room += MAX_SPELT_TIE - place.length
        else:
            ties[tensor] = []
    if room >= 0:
        return {tensor: tuple(map(str, tied)) for tensor, tied in ties.items()}
    return {t: cast("tuple[str, ...]", PlaceNames(tied) or ()) for t, tied in ties.items()}


def verify(uri: URILike, *, progress: Progress | None = None) -> Verification:
    """Read and check every byte of a checkpoint, in little memory.

    Args:
        uri: Anything that `load` reads.
        progress: Called with the bytes done and the bytes in all, as for `load`.

    Returns:
        What was read, and what another tool's format gave no means to check.

    Raises:
        DataLoss: Something is damaged or missing. The message names the file and the tensor.
        NotFound: There is no checkpoint.
        InvalidArgument: Several files could be meant.
        Unimplemented: The format is newer than this modfs.
    """

    def check(source: Source) -> Verification:
        source.prepare(source.tensors)
        nbytes = _nbytes(source.tensors)
        with Meter(progress, nbytes) as meter:
            source.read((ReadTarget(tensor, None) for tensor in source.tensors), meter)
        return Verification(len(source.tensors), nbytes, source.unchecked)

    return with_source(locate(uri), check)


def _nbytes(tensors: Iterable[StoredTensor]) -> int:
    return sum(tensor.spec.nbytes for tensor in tensors)
