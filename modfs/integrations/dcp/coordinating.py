"""The coordinator's part of one save: it names the shards, and commits once they are written."""

from __future__ import annotations

import io
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem

from modfs.checkpoint.format.names import make_unique
from modfs.checkpoint.format.tensors import OutgoingPiece, StoredTensor, make_spec
from modfs.checkpoint.frameworks.fidelity import loads_as_it_is
from modfs.checkpoint.frameworks.flatten import FlatState, flatten
from modfs.checkpoint.saving.commit import Transaction
from modfs.checkpoint.saving.pipeline import index_of, require_whole
from modfs.checkpoint.saving.plan import SavePlan
from modfs.checkpoint.saving.queue import wait_for_earlier_saves
from modfs.checkpoint.saving.ranks.division import divide
from modfs.checkpoint.saving.ranks.outlines import Holdings
from modfs.checkpoint.saving.shards import from_report, widest_first, write_shards
from modfs.errors import InvalidArgument
from modfs.files.location import Location
from modfs.files.progress import Meter
from modfs.integrations.dcp import sizes, trees

Orders: TypeAlias = dict[str, list[tuple[int, str]]]
"""For each of a rank's shards, the positions of its items in `tensors_in`, with their keys."""


class Report(NamedTuple):
    """What a rank tells the coordinator."""

    shards: list[Any]
    values: dict[str, bytes]
    """As the planner has pickled them. They are not stored so."""
    failure: Exception | None = None


def tensors_in(plan: dcp.SavePlan) -> list[tuple[WriteItem, TensorWriteData]]:
    return [(item, item.tensor_data) for item in plan.items if item.tensor_data]


class Save:
    def __init__(self, place: Location, plans: Sequence[dcp.SavePlan]) -> None:
        self._place = place
        self._paths: dict[str, trees.Path] = {}
        self._tensors: dict[str, StoredTensor] = {}
        for plan in plans:
            self._note(plan)
        _, pieces = self._flatten({})
        self._names = list(pieces)
        numbers = {name: number for number, name in enumerate(pieces)}
        listing = [(piece.key, *piece.spec[:3]) for piece in pieces.values()]
        holdings = [_holdings_of(plan, numbers) for plan in plans]
        self._division, orders = divide(listing, [range(len(listing))] * len(plans), holdings)

        wait_for_earlier_saves(place)
        self._stack = ExitStack()
        # PyTorch does not say when it gives up a save, as it does if a rank dies.
        weakref.finalize(self, self._stack.close)
        self._transaction = self._stack.enter_context(Transaction(place, overwrite=True))
        # The last is for any arrays inside the values that the planner takes whole, as in a tuple.
        *names, self._last = self._transaction.name_shards(sum(len(o.shards) for o in orders) + 1)
        unused = iter(names)
        self.orders: list[Orders] = [{next(unused): run for run in o.shards} for o in orders]

    def finish(self, reports: Sequence[Report]) -> None:
        with self._stack:
            values = {}
            for rank, (_, pickles, failure) in enumerate(reports):
                if failure:
                    failure.add_note(f"This was on rank {rank}.")
                    raise failure
                for name, data in pickles.items():  # This very job has just made them.
                    values[name] = torch.load(io.BytesIO(data), "cpu", weights_only=False)
                    if not loads_as_it_is(values[name]):
                        raise InvalidArgument(
                            f"cannot save {name!r}: without a pickle, this "
                            f"{type(values[name]).__name__} would not load as it is; make it of "
                            "plain values, or give it state_dict() and load_state_dict()"
                        )
            flat, pieces = self._flatten(values)
            numbers = [pieces[name].tensor for name in self._names]
            written = []
            for report, orders, runs in zip(reports, self.orders, self._division.runs, strict=True):
                runs = [[replace(p, tensor=numbers[p.tensor]) for p in run] for run in runs]
                written += from_report(report.shards, dict(zip(orders, runs, strict=True)))
            inner = widest_first([piece for piece in flat.tensors if piece.content])
            make_unique([*(piece for _, run, _ in written for piece in run), *inner])
            written += write_shards(self._place, {self._last: inner}, 1, Meter(None, 0))
            split = {numbers[number]: name for number, name in self._division.split_names.items()}
            plan = SavePlan({}, {}, flat.tree, [piece.spec for piece in flat.tensors], split)
            metadata = trees.PLANNED | sizes.as_metadata(values)
            self._transaction.commit(index_of(self._transaction, plan, written, metadata))

    def _note(self, plan: dcp.SavePlan) -> None:
        paths = plan.planner_data if isinstance(plan.planner_data, dict) else {}
        self._paths |= {name: path for name, path in paths.items() if type(path) is tuple}
        for item in plan.items:
            self._paths.setdefault(name := item.index.fqn, (name,))
            if (data := item.tensor_data) and name not in self._tensors:
                dtype = str(data.properties.dtype).removeprefix("torch.")
                try:
                    spec = make_spec("torch", dtype, tuple(data.size))
                except ValueError as error:
                    raise InvalidArgument(f"cannot save {name!r}: {error}") from None
                self._tensors[name] = StoredTensor(name, spec, ())

    def _flatten(self, values: dict[str, Any]) -> tuple[FlatState, dict[str, OutgoingPiece]]:
        """Return the state with these values, and the piece that stands for each planned tensor."""
        leaves = self._tensors | values
        tree = trees.nest({at: leaves[name] for name, at in self._paths.items() if name in leaves})
        names: list[str] = []
        flat = flatten(tree, lambda tensor: names.append(tensor.name))  # These get no content.
        require_whole(flat)
        return flat, dict(zip(names, (p for p in flat.tensors if not p.content), strict=True))


def _holdings_of(plan: dcp.SavePlan, numbers: dict[str, int]) -> Holdings:
    items = tensors_in(plan)
    boxes = [(tuple(data.chunk.offsets), tuple(data.chunk.sizes)) for _, data in items]
    tensors = [numbers[item.index.fqn] for item, _ in items]
    return Holdings(tensors, list(range(len(items))), boxes, [], threads=plan.storage_data[1])
