"""Finds the differences between two surfaces that would break a program written for the older."""

from typing import NamedTuple

MAY_ONLY_GROW = {"bases": "base", "flags": "flag", "choices": "choice", "arguments": "argument"}
MAY_ONLY_SHRINK = ["abstract", "required"]
MAY_NOT_CHANGE = ["value", "default", "label"]


def breaks(old, new):
    """Return one sentence for each thing that `old` promised and `new` does not keep."""
    return [
        f"{name}: {reason}"
        for name, entry in old.items()
        for reason in (entry_breaks(entry, new[name]) if name in new else ["is gone"])
    ]


def entry_breaks(old, new):
    if old["kind"] != new["kind"]:
        yield f"changed from {old['kind']} to {new['kind']}"
        return
    for key, noun in MAY_ONLY_GROW.items():
        if key == "choices" and key not in new:  # Any value is accepted.
            continue
        yield from (f"lost the {noun} {x}" for x in old.get(key, ()) if x not in new.get(key, ()))
    for key in MAY_ONLY_SHRINK:
        yield from (f"{x} became {key}" for x in new.get(key, ()) if x not in old.get(key, ()))
    for key in MAY_NOT_CHANGE:
        if key in old and old[key] != new.get(key):
            yield f"the {key} changed from {old[key]} to {new.get(key)}"
    if "choices" in new and "choices" not in old:
        yield f"takes only {', '.join(new['choices'])}"
    if old.get("repeats") and not new.get("repeats"):
        yield "can be given only once"
    if new.get("read_only") and not old.get("read_only"):
        yield "became read-only"
    if "parameters" in old:
        yield from signature_breaks(parse(old["parameters"]), parse(new.get("parameters", [])))


class Parameter(NamedTuple):
    name: str
    """`*args` and `**kwargs` stand for any names with those stars."""
    position: int | None
    by_keyword: bool
    default: str | None


def parse(words):
    parameters = []
    after_star = False
    for index, word in enumerate(words):
        name, _, default = word.partition("=")
        position = None if after_star else len(parameters)
        if word.startswith("**"):
            parameters.append(Parameter("**kwargs", None, True, None))
        elif word.startswith("*"):
            after_star = True
            if word != "*":
                parameters.append(Parameter("*args", position, False, None))
        elif word != "/":
            parameters.append(Parameter(name, position, "/" not in words[index:], default or None))
    return parameters


def signature_breaks(old, new):
    by_name = {parameter.name: parameter for parameter in new}
    by_position = {parameter.position: parameter for parameter in new if parameter.name[0] != "*"}
    kept = []
    for was in old:
        is_nameless = not was.by_keyword and was.name != "*args"
        now = by_position.get(was.position) if is_nameless else by_name.get(was.name)
        if now is None:
            yield f"the parameter {was.name} is gone"
            continue
        kept.append(now)
        if was.by_keyword and not now.by_keyword:
            yield f"{was.name} became positional-only"
        if was.position is not None and now.position is None:
            yield f"{was.name} became keyword-only"
        elif was.position not in (None, now.position):
            yield f"{was.name} moved from position {was.position + 1} to {now.position + 1}"
        if was.default is not None and now.default is None:
            yield f"{was.name} became required"
        elif was.default not in (None, now.default):
            yield f"the default of {was.name} changed from {was.default} to {now.default}"
    for now in new:
        if now not in kept and now.default is None and now.name[0] != "*":
            yield f"the new parameter {now.name} is required"
