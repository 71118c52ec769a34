"""What a PyTorch module will take, if it has hooks or loading code of its own."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from modfs.checkpoint.format.limits import MAX_DEPTH
from modfs.checkpoint.format.tree import with_metadata
from modfs.checkpoint.frameworks.keras import renumbering
from modfs.checkpoint.frameworks.objects import AsSaved
from modfs.checkpoint.frameworks.rehearsal import Inconclusive, placeholders, rehearse
from modfs.checkpoint.frameworks.torch.arrays import is_made_of_tensors
from modfs.checkpoint.frameworks.torch.meta import HolderLoader

_LISTING = "Error(s) in loading state_dict"
_UNFIT = re.compile(r'size mismatch for (.+?): copying|parameter named "(.+?)", expected')


class _Outcome(NamedTuple):
    """What came of a rehearsal."""

    unfit: set[str]
    misplaced: set[str]
    """The keys that it found missing or unexpected."""
    state: dict[str, Any]


class ModuleLoader(HolderLoader):
    is_module = True

    def __init__(self, target: Module) -> None:
        super().__init__(target)
        self._has_versions = True
        if isinstance(self.state, dict) and any(map(_is_subclass, self.state.values())):
            # A detached one may not share its inner tensors, and does not share its attributes.
            live: dict[str, Any] = dict(target.named_parameters(remove_duplicate=False))
            live |= target.named_buffers(remove_duplicate=False)
            self.state.update(
                {k: t for k, t in live.items() if k in self.state and _is_subclass(t)}
            )

    def names_for(self, saved: dict[Any, Any]) -> dict[Any, Any] | None:
        return renumbering(self.target, saved, self.state)

    def expect(self, saved: Any) -> None:
        if isinstance(saved, dict) and isinstance(self.state, dict):
            for key in self.state.keys() & saved.keys():
                if str(key).rpartition(".")[2] == "_extra_state":  # Only the module knows its form.
                    self.state[key] = AsSaved

    def takes(self, saved: dict[Any, Any], keys: set[Any]) -> dict[Any, str | None]:
        """Return those of the mismatched keys that it takes, with the dtype that each then has."""
        own = self._own_loaders()
        if type(self.target).load_state_dict is not Module.load_state_dict:
            own[""] = self.target
        candidates = {key for key in keys if any(name in own for name in _ancestors(key))}
        if not candidates or not all(isinstance(key, str) for key in saved):
            return {}
        try:
            outcome = self._rehearse(saved)
        except Inconclusive:
            return self._likely_taken(saved, candidates, own)
        except Exception:  # Whatever its own code raises is its refusal.
            return {}
        refused = outcome.unfit | outcome.misplaced
        if outcome.unfit - saved.keys() or outcome.misplaced - keys:
            refused |= saved.keys() ^ self.state.keys()  # A hook moved an entry, to no avail.
        return {key: _dtype(outcome.state.get(key)) for key in candidates - refused}

    def _rehearse(self, saved: dict[Any, Any]) -> _Outcome:
        versions = dict(getattr(self.state, "_metadata", {}))
        versions |= placeholders(getattr(saved, "_metadata", {}))
        outcome = rehearse(self.target, lambda twin: _try(twin, saved, versions))
        if outcome.misplaced and not hasattr(saved, "_metadata"):
            # With no versions, a layer expects its oldest form.
            bare = rehearse(self.target, lambda twin: _try(twin, saved, {}))
            if bare.misplaced < outcome.misplaced:
                self._has_versions = False
                return bare
        return outcome

    def _likely_taken(
        self, saved: dict[Any, Any], keys: set[Any], own: dict[str, Module]
    ) -> dict[Any, str | None]:
        """Without a rehearsal, trust code other than a norm layer's with all but its parameters."""
        trusted = {name for name, module in own.items() if not hasattr(module, "running_mean")}
        parameters = self.target.named_parameters(remove_duplicate=False)
        fixed = {name for name, parameter in parameters if not is_lazy(parameter)}
        keys = {key for key in keys if not trusted.isdisjoint(_ancestors(key))}
        may_move = any(key not in self.state for key in keys)
        return {
            key: _dtype(self.state.get(key))
            for key in keys
            if (key not in fixed if key in saved else may_move)
        }

    def _own_loaders(self) -> dict[str, Module]:
        """Return the submodules that do more than copy, other than those that shard or wrap."""
        return {
            name: module
            for name, module in self.target.named_modules(remove_duplicate=False)
            if any(not home.startswith("torch.distributed") for home in _loading_code(module))
        }

    def load(self, state: Any) -> None:
        if isinstance(state, dict):
            self._prepare(state)
        self.target.load_state_dict(state)

    def _prepare(self, state: dict[Any, Any]) -> None:
        if not self._has_versions:
            vars(state).pop("_metadata", None)
        own = self._own_loaders()
        foreign = {
            name
            for name, module in own.items()
            if any(not home.startswith("torch.") for home in _loading_code(module))
        }
        for key, tensor in state.items() if own else ():
            live = self.state.get(key)
            if not (isinstance(tensor, torch.Tensor) and isinstance(live, torch.Tensor)):
                continue
            if tensor is not live:
                state[key] = tensor if live.is_meta else tensor.to(live.device)
            elif type(tensor) is torch.Tensor and str(key).rpartition(".")[0] in foreign:
                state[key] = tensor.clone()  # Its code takes this to be apart from its own memory.


def _try(twin: Any, saved: dict[Any, Any], versions: dict[str, Any]) -> _Outcome:
    state = placeholders(with_metadata(saved.items(), {}), "torch")
    state._metadata = copy.deepcopy(versions)
    reports: list[Any] = []
    twin.register_load_state_dict_post_hook(lambda _, report: reports.append(report))
    listing = ""
    try:
        twin.load_state_dict(state)
    except RuntimeError as error:
        if not (listing := str(error)).startswith(_LISTING):
            raise
    misplaced = {key for report in reports for key in report.unexpected_keys}
    if "Missing key(s)" in listing:
        misplaced.update(key for report in reports for key in report.missing_keys)
    unfit = {one or other for one, other in _UNFIT.findall(listing)}
    if listing and not (unfit or misplaced or "meta" in listing):
        raise ValueError(listing)  # The module's own complaint, which names no key.
    return _Outcome(unfit, misplaced, twin.state_dict())


def _loading_code(module: Module) -> list[str]:
    """Return the Python modules of the code that this one adds to the plain copying."""
    hooks = [
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    ]
    if type(module)._load_from_state_dict is not Module._load_from_state_dict:
        hooks.append(type(module)._load_from_state_dict)
    hooks = [getattr(hook, "hook", hook) for hook in hooks]
    return [getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks]


def _ancestors(key: Any) -> Collection[str]:
    steps = str(key).split(".", MAX_DEPTH)
    return [".".join(steps[:count]) for count in range(len(steps))]


def _is_subclass(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_made_of_tensors(type(value))


def _dtype(value: Any) -> str | None:
    return str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else None
