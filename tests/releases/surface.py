"""Describes the public surface as JSON, by the names that users know and no others.

`python -m tests.releases.surface` prints it, one entry a line. `compatibility.py` says what each
key of an entry promises.
"""

import ast
import dataclasses
import enum
import functools
import http.client
import importlib
import importlib.metadata
import inspect
import json
import pkgutil
import textwrap
import tomllib
from contextlib import closing, suppress
from inspect import Parameter
from pathlib import Path
from typing import Protocol
from unittest import mock

import click

import modfs
import modfs.runtime as rt
from modfs_gcs.server import Server

CHECKOUT = Path(__file__).resolve().parents[2]
PUBLIC_MODULES = [
    "modfs",
    "modfs.abi",
    "modfs.checkpoint",
    "modfs.errors",
    "modfs.extend",
    "modfs.native",
    "modfs.object_store",
    "modfs.object_store.crc32c",
    "modfs.object_store.network",
    "modfs.runtime",
    "modfs.runtime.extend",
    "modfs.threads",
    "modfs.uri",
    "modfs_azure.folders",
    "modfs_c",
    "modfs_conformance",
    "modfs_conformance.faults",
    "modfs_cuda",
    "modfs_dask",
    "modfs_fsspec",
    "modfs_fsspec.adapter",
    "modfs_gcs",
    "modfs_gcs.server",
    "modfs_memory",
    "modfs_posix",
    "modfs_s3.sweeping",
]

# Special methods that give a class no ability that `object` lacks.
HOUSEKEEPING = {
    f"__{name}__"
    for name in [
        *("init", "new", "post_init", "init_subclass", "del", "setattr", "delattr", "hash"),
        *("repr", "str", "reduce", "getstate", "setstate", "replace", "annotate_func"),
    ]
}
# The other special methods get their arguments from Python, by position.
TAKE_KEYWORDS = {"__call__", "__array__", "__dlpack__"}


def describe():
    """Return today's surface."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    surface = describe_modules(map(importlib.import_module, PUBLIC_MODULES))
    for name, instance in unexported_results().items():
        surface |= describe_members(name, type(instance))
    surface |= describe_hooks(Path(modfs.__file__).parent)
    for group, names in project["entry-points"].items():
        surface |= {f"entry point {group}: {name}": {"kind": "entry point"} for name in names}
    for entry in importlib.metadata.distribution("modfs").entry_points:
        if entry.group == "modfs.filesystems":
            for scheme, filesystem in entry.load().modfs_filesystems().items():
                surface |= describe_options(scheme, filesystem)
    for name, target in project["scripts"].items():
        surface |= describe_command(name, command_behind(pkgutil.resolve_name(target)))
    return surface


def as_text(surface):
    lines = [f"{json.dumps(name)}: {json.dumps(surface[name])}" for name in sorted(surface)]
    return "{\n" + ",\n".join(lines) + "\n}\n"


# Python names.


def describe_modules(modules):
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in module.__all__
    }
    surface = {}
    for name, value in exported.items():
        if inspect.isclass(value):
            surface[name] = describe_class(value, exported)
            surface |= describe_members(name, value)
        elif callable(value) and is_ours(value):
            surface[name] = {"kind": "function", "parameters": spell(parameters_of(value))}
        else:
            surface[name] = describe_attribute(value)
    return surface


def describe_class(cls, exported):
    bases = {name.rpartition(".")[2] for name, value in exported.items() if is_base(value, cls)}
    for base in cls.__mro__[1:-1]:
        if not is_ours(base) and base.__module__ not in ("abc", "typing"):
            bases.add(base.__name__)
    entry = {"kind": "class", "bases": sorted(bases)}
    abstract = getattr(cls, "__abstractmethods__", ())
    if Protocol in cls.__bases__:  # Those who implement it inherit nothing.
        abstract = [name for name in declared_by(cls) if not name.startswith("_")]
    elif not issubclass(cls, enum.Enum):
        entry["parameters"] = spell(parameters_of(cls))
    return without_blanks(entry | {"abstract": sorted(abstract)})


def describe_members(prefix, cls):
    names = {name for base in cls.__mro__ if is_ours(base) for name in declared_by(base)}
    members = {}
    for name in names:
        member = inspect.getattr_static(cls, name, None)
        function = inspect.unwrap(member)
        is_method = inspect.isfunction(function)
        if name.endswith("__") and is_method and is_ours(function) and name not in HOUSEKEEPING:
            members[name] = describe_method(member) if name in TAKE_KEYWORDS else {"kind": "method"}
        elif not name.startswith("_"):
            members[name] = describe_method(member) if is_method else describe_attribute(member)
    if issubclass(cls, enum.Enum):
        for name, member in cls.__members__.items():
            members[name] = {"kind": "member", "value": literal(member.value)}
    return {f"{prefix}.{name}": entry for name, entry in members.items()}


def describe_method(member):
    parameters = parameters_of(inspect.unwrap(member))
    if not isinstance(member, staticmethod):
        del parameters[0]
    kind = "function" if isinstance(member, staticmethod | classmethod) else "method"
    return {"kind": kind, "parameters": spell(parameters)}


def describe_attribute(value):
    entry = {"kind": "attribute"}
    if isinstance(value, enum.Flag):
        entry["flags"] = [flag.name for flag in value]
    elif isinstance(value, bool | int | float | str | enum.Enum):
        entry["value"] = literal(value)
    elif isinstance(value, property):
        entry["read_only"] = value.fset is None
    return without_blanks(entry)


@functools.cache
def declared_by(cls):
    """Return the names in a class's body, and those that its methods set on `self`."""
    names = {*vars(cls), *inspect.get_annotations(cls)}
    for function in filter(inspect.isfunction, vars(cls).values()):
        with suppress(OSError):  # The methods that a dataclass is given have no source.
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
                match node:
                    case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                        names.add(node.attr)
    return names


def unexported_results():
    """Return objects that the manual describes, although their classes have no public name."""
    with Server() as server:
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as client:
            client.request("GET", "/storage/v1/b/missing")
            client.getresponse().read()
        return {
            "modfs.runtime.function(...)": rt.function(lambda x: x),
            "modfs.runtime.Device.execute_piece(piece)": piece_given_to_a_device(),
            "modfs_gcs.server.Server().requests": server.requests,
            "modfs_gcs.server.Server().requests[0]": server.requests[0],
        }


def piece_given_to_a_device():
    pieces = []

    class Listener(rt.ParallelDevice):
        def execute_piece(self, piece, inputs):
            pieces.append(piece)
            return super().execute_piece(piece, inputs)

    with rt.Context(cpu_devices=2) as context:
        device = Listener(context, ["/cpu:0", "/cpu:1"])
        with rt.device(device.name):
            rt.function(lambda x: x * x + x)(rt.tensor(1.0))
    return pieces[0]


def is_ours(value):
    return value.__module__.startswith("modfs")


def is_base(value, cls):
    return any(value is base for base in cls.__mro__[1:])


# Signatures. A record's fields are the parameters of its class.


def parameters_of(function):
    parameters = dict(inspect.signature(function).parameters)
    if inspect.isclass(function) and dataclasses.is_dataclass(function):
        for field in dataclasses.fields(function):
            if field.name in parameters and field.default_factory is not dataclasses.MISSING:
                default = field.default_factory()
                parameters[field.name] = parameters[field.name].replace(default=default)
    return list(parameters.values())


def spell(parameters):
    """Return the parameters as Python writes them, such as `["uri", "*", "keys=None"]`."""
    stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
    words = []
    for parameter in parameters:
        if parameter.kind is Parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        default = "" if parameter.default is Parameter.empty else f"={literal(parameter.default)}"
        words.append(f"{stars.get(parameter.kind, '')}{parameter.name}{default}")
    if count := sum(parameter.kind is Parameter.POSITIONAL_ONLY for parameter in parameters):
        words.insert(count, "/")
    return words


def literal(value):
    """Spell a value, without the module or the address that its `repr` may give."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, int | float | str | bytes | tuple | list | dict):
        return repr(value)
    name = getattr(value, "__name__", "_")
    return name if name[0].isalpha() else "..."


def without_blanks(entry):
    return {key: value for key, value in entry.items() if value}


# Plugins.


def describe_hooks(package):
    """Read the hooks from the source, since importing every module would import every framework."""
    sources = [path.read_text() for path in package.rglob("*.py")]
    return {
        f"hook {node.name}": {
            "kind": "hook",
            "arguments": [argument.arg for argument in node.args.args if argument.arg != "self"],
        }
        for source in sources
        if "hookspec" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef)
        and any("hookspec" in ast.unparse(decorator) for decorator in node.decorator_list)
    }


def describe_options(scheme, filesystem):
    options = [p.replace(kind=Parameter.KEYWORD_ONLY) for p in parameters_of(filesystem.Options)]
    options.append(
        Parameter(
            "stat_cache_max_age", Parameter.KEYWORD_ONLY, default=filesystem.stat_cache_max_age
        )
    )
    return {f"options of {scheme}://": {"kind": "options", "parameters": spell(options)}}


# Commands.


def command_behind(script):
    """Return the Click command that a console script runs."""
    stop = mock.patch.object(click.Command, "main", autospec=True, side_effect=SystemExit)
    with stop as main, suppress(SystemExit):
        script()
    return main.call_args.args[0]


def describe_command(name, command, parent=None):
    context = click.Context(command, parent, **command.context_settings)
    inputs, required = {}, []
    position, follows_many = 0, False
    for parameter in command.get_params(context):
        entry = describe_input(parameter, context)
        if isinstance(parameter, click.Argument):
            position += 1
            spellings = [f"argument {position}"]
            entry["label"] = parameter.human_readable_name.strip("[].")
            # After a list of any length, even an optional argument takes the caller's last word.
            is_required = parameter.required or follows_many
            follows_many |= parameter.nargs == -1
        else:
            spellings, is_required = parameter.opts + parameter.secondary_opts, parameter.required
        inputs |= {f"$ {name} {spelling}": entry for spelling in spellings}
        required += spellings if is_required else []
    surface = {f"$ {name}": without_blanks({"kind": "command", "required": required}), **inputs}
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            subcommand = command.get_command(context, child)
            surface |= describe_command(f"{name} {child}", subcommand, context)
    return surface


def describe_input(parameter, context):
    info = parameter.to_info_dict()
    if info.get("is_flag"):
        return {"kind": "flag", "default": literal(bool(info["default"]))}
    choices = info["type"].get("choices", ())
    return without_blanks(
        {
            "kind": info["param_type_name"],
            "default": literal(info["default"]),
            "repeats": info["multiple"] or info["nargs"] == -1,
            "choices": [parameter.type.normalize_choice(choice, context) for choice in choices],
        }
    )


if __name__ == "__main__":
    print(as_text(describe()), end="")
