"""What PyTorch's objects will take, which is more than a fresh one's `state_dict` shows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import LBFGS, Adafactor, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from modfs.checkpoint.format.tensors import StoredTensor
from modfs.checkpoint.frameworks.objects import AsSaved


def expected_state(saved: Any, target: Any) -> tuple[Any, Callable[[Any], object]] | str:
    """Return the state to restore into and the function that loads it.

    For an optimizer of other parameters, return why its `param_groups` are refused.
    """
    state = target.state_dict()
    if isinstance(target, Optimizer) and _is_optimizers(saved) and _is_optimizers(state):
        if reason := _why_other_parameters(saved["param_groups"], state["param_groups"]):
            return reason
        expected = _expected_by_optimizer(saved, state, target)
        # Without `strict`, room that nothing was read into must not become a moment.
        unfilled = [
            number
            for number, blanks in expected["state"].items()
            if blanks
            and not state["state"].get(number)
            and not _fit(saved["state"][number], blanks)
        ]
        return expected, functools.partial(_load_optimizer, target, unfilled)
    if isinstance(target, torch.nn.Module) and isinstance(saved, dict):
        for key in state.keys() & saved.keys():
            if str(key).rpartition(".")[2] == "_extra_state":  # Only the module knows its form.
                state[key] = AsSaved
    elif isinstance(target, LRScheduler) and isinstance(saved, dict):
        # These attributes can first appear in a step.
        state = {key: AsSaved for key in saved if str(key).startswith("_")} | state
    return state, target.load_state_dict


def _is_optimizers(state: Any) -> bool:
    match state:
        case {"state": dict(), "param_groups": list(groups)}:
            return all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups)
    return False


def _why_other_parameters(saved: list[Any], live: list[Any]) -> str | None:
    """State is matched to parameters by position, so none of it is good if those differ."""
    was, now = ([len(group["params"]) for group in groups] for groups in (saved, live))
    if was != now:
        return f"reshaped: saved with groups of {was} parameters, and the target has {now}"
    for old, new in zip(saved, live, strict=True):
        names = zip(old.get("param_names", ()), new.get("param_names", ()), strict=False)
        for before, after in names:
            if before != after:
                return f"renamed: the parameter {before!r} was saved where the target has {after!r}"
    return None


def _parameters(optimizer: Optimizer, state: dict[str, Any]) -> dict[Any, torch.Tensor]:
    numbers = (number for group in state["param_groups"] for number in group["params"])
    live = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return dict(zip(numbers, live, strict=True))


def _expected_by_optimizer(saved: Any, state: Any, optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's state as it would be after the steps that the saved one took."""
    parameters = _parameters(optimizer, saved)
    moments = {}
    for number, entries in saved["state"].items():
        if live := state["state"].get(number):
            moments[number] = live
        elif number in parameters and isinstance(entries, dict):
            moments[number] = {
                key: _blank(entry, parameters[number], optimizer) for key, entry in entries.items()
            }
        else:
            moments[number] = None
        if isinstance(optimizer, LBFGS):  # Its history grows from step to step.
            moments[number] = None
    # Schedulers and steps add to a group's settings.
    groups = [
        dict.fromkeys(old)
        | {key: value for key, value in new.items() if key in old or key in optimizer.defaults}
        for old, new in zip(saved["param_groups"], state["param_groups"], strict=True)
    ]
    for group, live_group in zip(groups, state["param_groups"], strict=True):
        group["params"] = live_group["params"]
    return {**state, "state": moments, "param_groups": groups}


def _blank(entry: Any, parameter: torch.Tensor, optimizer: Optimizer) -> torch.Tensor | None:
    """Return room for a moment, placed like its parameter, or None to take it as it was saved."""
    if type(entry) is not StoredTensor or not entry.spec.shape:
        return None
    is_stock = type(optimizer).__module__.startswith("torch.optim.")
    if is_stock and not isinstance(optimizer, Adafactor | LBFGS):
        return torch.empty_like(parameter)  # Any other shape or dtype is a mismatch.
    if entry.spec.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=getattr(torch, entry.spec.dtype))
    return None


def _fit(entries: dict[Any, Any], blanks: dict[Any, torch.Tensor | None]) -> bool:
    return all(
        (blank.shape, blank.dtype)
        == (entries[key].spec.shape, getattr(torch, entries[key].spec.dtype))
        for key, blank in blanks.items()
        if blank is not None
    )


def _load_optimizer(optimizer: Optimizer, unfilled: list[Any], state: dict[str, Any]) -> None:
    for number in unfilled:
        del state["state"][number]
    optimizer.load_state_dict(state)
    # That cast every moment to its parameter's dtype, even those that the optimizer keeps wider.
    for number, parameter in _parameters(optimizer, state).items():
        if isinstance(entries := state["state"].get(number), dict):
            loaded = optimizer.state[parameter]
            for key, exact in entries.items():
                cast = loaded.get(key)
                is_tensor = isinstance(exact, torch.Tensor) and isinstance(cast, torch.Tensor)
                if is_tensor and key != "step" and cast.dtype != exact.dtype:
                    loaded[key] = exact.to(cast.device)
