"""Bringing one local step to the bucket as a save would: the same files, under the fence."""

from __future__ import annotations

from collections.abc import Container
from contextlib import suppress

from modfs.abi import WriteMode, WriteOptions
from modfs.checkpoint.format.index import Index, renamed
from modfs.checkpoint.loading.calls import verify
from modfs.checkpoint.manager.run import Run
from modfs.checkpoint.manager.steps import Status, Step
from modfs.checkpoint.manager.writing import BegunSave
from modfs.checkpoint.saving.commit import Transaction, new_alias
from modfs.errors import DataLoss, Error, FailedPrecondition, NotFound, Unavailable
from modfs.files.copying import shards, twins
from modfs.files.copying.indexes import HeldIndex
from modfs.files.copying.order import INDEX_NAME, mark_name
from modfs.files.copying.record import from_text
from modfs.files.location import Location
from modfs.files.tuning import threads_for
from modfs.threads import map_in_threads


def upload(
    source: Location, number: int, bucket: Run, owed: Container[int], *, rewind: bool = False
) -> None:
    """Upload the save that a local step holds now. `DataLoss` means that this is damaged."""
    while True:
        held = None
        try:
            held = HeldIndex(source, INDEX_NAME, among_ours=True)
            return _send(held, number, bucket, owed, rewind)
        except (DataLoss, NotFound) as error:
            bucket.fence.check()  # The job that replaced this one may have deleted either copy.
            if not held:
                raise DataLoss("the step's index is missing", source.uri) from error
            if not held.is_replaced():
                _require_sound(source, held.save_id)
                if isinstance(error, DataLoss):
                    raise Unavailable(f"it was damaged on its way: {error}", source.uri) from error
                raise


def _require_sound(source: Location, save_id: str | None) -> None:
    try:
        verify(source.address)
    except DataLoss:
        if save_id:
            with suppress(Error):
                source.child(mark_name(save_id, "damaged")).write_bytes(b"")
        raise


def _send(held: HeldIndex, number: int, bucket: Run, owed: Container[int], rewind: bool) -> None:
    index = Index(held.data, held.location.uri)
    if not (stamp := index.is_ours and index.stamp):
        raise FailedPrecondition("the step was saved over, and not by a manager", held.location.uri)
    metric = from_text(stamp.metric)
    step = Step(number, {}, Status.GOOD, True, save_id=index.save_id, stamp=stamp, metric=metric)
    begun = bucket.writer.begin(step, rewind=rewind)
    try:
        _commit(held, index, number, bucket, begun)
    except FailedPrecondition:
        # `gc` has taken an attempt for dead. It may yet delete those names, however long from now.
        begun = bucket.writer.begin(step._replace(save_id=new_alias(index.save_id)), rewind=rewind)
        _commit(held, index, number, bucket, begun)
    bucket.survey.give_verdict(number, begun.fenced.save_id, True)
    # Their uploads will use the same names again, which a deletion that stalled would then take.
    to_come = [old.number for old in begun.obsolete if old.number > number and old.number in owed]
    bucket.writer.finish(number, begun, to_come)


def _commit(held: HeldIndex, index: Index, number: int, bucket: Run, begun: BegunSave) -> None:
    """Commit the step in the bucket, under the save id that it was begun with."""
    directory, save_id = bucket.directory(number), begun.fenced.save_id
    data = renamed(held.data, index.save_id, save_id)
    copies = {name: directory.child(name.replace(index.save_id, save_id)) for name in held.shards}
    # It is given no shards to delete on failure: the job that takes over uploads the same names.
    with Transaction(directory, overwrite=True, fenced=begun.fenced) as transaction:
        _bring_shards(held, copies, _twins(held, bucket, begun), threads_for(directory))
        transaction.check([s._replace(name=copies[s.name].name) for s in index.shards()])
        transaction.commit(data)


def _twins(held: HeldIndex, bucket: Run, begun: BegunSave) -> dict[str, Location]:
    if all(expected.origin in ("", name) for name, expected in held.expected.items()):
        return {}
    good = [n for n, step in bucket.survey.steps().items() if step.status is Status.GOOD]
    return twins.find_twins(bucket.survey.root, good, begun.neighbour)


def _bring_shards(
    held: HeldIndex, copies: dict[str, Location], found: dict[str, Location], threads: int
) -> None:
    def bring(name: str) -> None:
        source, copy = held.location.parent.child(name), copies[name]
        expected = held.expected[name]
        twin = found.get(expected.origin)
        # A file of that name may be one that an earlier attempt has committed.
        is_new = twin and not copy.stat_if_any()
        if not (twin and is_new and twins.clone_twin(twin, source, copy, expected, lambda: None)):
            options = WriteOptions(WriteMode.REPLACE, durable=True, size_hint=expected.size)
            shards.copy_verified(source, copy, expected, options, lambda count: None)

    # A link keeps its old date, so it waits for a fresh file that shows `gc` that the save lives.
    cloned = {name for name, expected in held.expected.items() if expected.origin in found}
    for names in held.shards - cloned, cloned:
        map_in_threads(bring, sorted(names), threads)
