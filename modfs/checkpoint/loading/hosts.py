"""A restore whose arrays are on hosts: each host reads its own from the store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from modfs.checkpoint.loading.allocation import allocate
from modfs.checkpoint.loading.batches import BatchedRead
from modfs.checkpoint.protocols.hosts import Host, PortableLocation
from modfs.checkpoint.sources import Source, whole_targets, with_source
from modfs.dtypes import Array
from modfs.errors import Changed, NotFound
from modfs.files.location import Location
from modfs.files.progress import Meter
from modfs.threads import map_in_threads


class HostedRead(NamedTuple):
    host: Host
    take_handle: Callable[[Any], object]
    fallback: BatchedRead
    """The same read, made through this process."""


def hosts_can_read(source: Source, location: Location) -> bool:
    """Only a save's id proves that a host has opened the checkpoint that was checked here."""
    return source.save_id is not None and location.is_portable


def read_on_hosts(
    source: Source, location: Location, reads: Sequence[HostedRead], verify: bool, meter: Meter
) -> None:
    """Have the hosts read side by side. Their arrays change only once all have succeeded."""
    numbers = {tensor: number for number, tensor in enumerate(source.tensors)}
    shares: dict[Host, list[HostedRead]] = defaultdict(list)
    for each in reads:
        shares[each.host].append(each)

    def read(host: Host) -> list[Any]:
        tensors = [each.fallback.tensor for each in shares[host]]
        wanted = [numbers[tensor] for tensor in tensors]
        job = partial(_read_on_host, PortableLocation.of(location), source.save_id, wanted, verify)
        _, handles = host.run(job, [])
        meter.advance(sum(tensor.spec.nbytes for tensor in tensors))
        return handles

    results = map_in_threads(read, shares, len(shares))
    for share, handles in zip(shares.values(), results, strict=True):
        for each, handle in zip(share, handles, strict=True):
            each.take_handle(handle)


def _read_on_host(
    place: PortableLocation, save_id: str | None, numbers: list[int], verify: bool, _: list[Array]
) -> tuple[None, list[Array]]:
    advice = "it has just been changed, or the processes do not share one store"

    def read(source: Source) -> list[Array]:
        if source.save_id != save_id:
            raise Changed(f"another process finds a different save here; {advice}", place.uri)
        tensors = [source.tensors[number] for number in numbers]
        source.prepare(tensors)
        arrays = allocate(tensors)
        source.read(whole_targets(tensors, arrays), Meter(None, 0))
        return arrays

    try:
        return None, with_source(place.resolve(), read, verify=verify)
    except NotFound as error:
        raise NotFound(f"{error.message}, for another process; {advice}", error.uri) from error
