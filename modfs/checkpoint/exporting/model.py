"""Finding one model in a state, and the names that the model itself has for its tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from modfs.caller import warn
from modfs.checkpoint import plain
from modfs.checkpoint.format.limits import MAX_HEADER_SIZE
from modfs.checkpoint.format.names import abridge
from modfs.checkpoint.format.prefixes import unwrapped
from modfs.checkpoint.format.selection import leaves, select, subtree
from modfs.checkpoint.format.tensors import StoredTensor
from modfs.errors import InvalidArgument, NotFound


def container_of(key: str) -> str | None:
    """Return what holds all that a key names: itself, or for `state/model.` the dict `state`."""
    return (key.rpartition("/")[0] or None) if key.endswith(".") else key


def find_model(skeleton: Any, keys: Sequence[str] | None, uri: str) -> dict[str, StoredTensor]:
    """Return a flat state dict, with a tied tensor under each of its names."""
    prefix = ""
    if keys is not None and len(keys) == 1:
        prefix = keys[0].rpartition("/")[2] if keys[0].endswith(".") else ""
        if key := container_of(keys[0]):
            skeleton = subtree(select(skeleton, [key], uri), key)
    elif keys is not None:
        skeleton = select(skeleton, keys, uri)
    found = [(place, leaf) for place, leaf in leaves(skeleton) if isinstance(leaf, StoredTensor)]
    plain.check_names((place for place, _ in found), MAX_HEADER_SIZE, uri)
    named = [(str(place), tensor) for place, tensor in found]
    if prefix:
        named = [(name[len(prefix) :], leaf) for name, leaf in named if name.startswith(prefix)]
        if not named:
            raise NotFound(f"the checkpoint has no name that begins with {prefix!r}", uri)
    if not named:
        raise InvalidArgument("there is no tensor to export", uri)

    names = _flat([name for name, _ in named], keys is not None, uri)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidArgument(f"several tensors would be called {abridge(repeated)}", uri)
    own = unwrapped(names)
    return {own[name]: tensor for name, (_, tensor) in zip(names, named, strict=True)}


def report_wrappers(
    skeleton: Any, keys: Sequence[str] | None, names: Collection[str], uri: str
) -> None:
    """Warn of a wrapper that only the user can remove, since transformers raises no error."""
    is_lightning = isinstance(skeleton, dict) and "pytorch-lightning_version" in skeleton
    firsts = {name.partition(".")[0] for name in names}
    if any(".base_layer." in name for name in names):
        warn(
            f"{uri}: PEFT wraps this model's layers, so from_pretrained will miss their weights; "
            "save it after merge_and_unload()"
        )
    elif is_lightning and keys in (None, ["state_dict"]) and len(firsts) == 1:
        warn(
            f"{uri}: the names are a LightningModule's, so from_pretrained may miss every weight; "
            f"keys='state_dict/{firsts.pop()}.' gives the model inside it"
        )


def _flat(names: list[str], is_chosen: bool, uri: str) -> list[str]:
    """Name tensors from the one dict that holds them all. Several are joined only on request."""
    parents = dict.fromkeys(name.rpartition("/")[0] for name in names)
    if len(parents) == 1:
        return [name.rpartition("/")[2] for name in names]
    if not is_chosen:
        first_of_each = {parent.partition("/")[0]: parent for parent in reversed(parents)}
        places = [name or "the top level" for name in reversed(first_of_each.values())]
        raise InvalidArgument(
            f"tensors lie in several places; name the model's with keys: {abridge(places, 20)}", uri
        )
    joined = [name.replace("/", ".") for name in names]
    nested = [new for old, new in zip(names, joined, strict=True) if old != new]
    plain.report(uri, "this is not one state_dict, so nested names were joined with dots", nested)
    return joined
