"""The hooks that a plugin module may implement, and how such a module is imported."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from types import ModuleType

import pluggy

from modfs.abi import FileSystem
from modfs.errors import Error, FailedPrecondition, InvalidArgument, NotFound
from modfs.registry.installed import EntryPoint

hookimpl = pluggy.HookimplMarker("modfs")
hookspec = pluggy.HookspecMarker("modfs")


class FileSystemHooks:
    @hookspec
    def modfs_filesystems(self) -> Mapping[str, type[FileSystem]] | None:
        """Return the schemes that this plugin owns. The owner of `a` also serves `a+anything`."""

    @hookspec(firstresult=True)
    def modfs_fallback_filesystem(self, scheme: str) -> type[FileSystem] | None:
        """Return a filesystem for a scheme that nobody owns, or None to pass."""


def plugin_source(plugin: str | os.PathLike[str]) -> str:
    """Return what identifies a plugin in any process: an absolute path, or a module name."""
    text = os.fspath(plugin)
    if isinstance(plugin, os.PathLike) or os.sep in text or text.endswith(".py"):
        return os.path.realpath(text)
    return text


def import_plugin(source: str) -> ModuleType:
    """Import a plugin from what `plugin_source` returned."""
    if os.path.isabs(source):
        return _import_path(source)
    try:
        return importlib.import_module(source)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise NotFound(
                f"plugin {source} is not an installed module; install it, or give its path"
            ) from error
        raise import_failure(source, error) from error


def import_entry_point(entry: EntryPoint) -> object:
    """Import an installed plugin."""
    try:
        return entry.load()
    except Exception as error:
        raise import_failure(entry.value, error) from error


def refusal(origin: str, reason: str, kind: type[Error] = FailedPrecondition) -> Error:
    """Return the error for a plugin of which nothing is loaded."""
    return kind(f"plugin {origin} is refused: {reason}")


def hook_failure(origin: str, error: Exception) -> Error:
    """Return the error for a plugin whose hook raised."""
    return refusal(origin, f"its hook failed ({type(error).__name__}: {error})")


def import_failure(origin: str, error: Exception) -> Error:
    """Return the error for a plugin whose import raised."""
    if isinstance(error, ModuleNotFoundError):
        cure = f"install the package that provides {error.name}"
    else:
        cure = "repair or reinstall the plugin"
    return FailedPrecondition(
        f"plugin {origin} failed to import ({type(error).__name__}: {error}); {cure}"
    )


def _import_path(path: str) -> ModuleType:
    file = os.path.join(path, "__init__.py") if os.path.isdir(path) else path
    if not os.path.isfile(file):
        raise NotFound(f"plugin {path} is neither a Python file nor a package")
    name = os.path.basename(path).removesuffix(".py").replace(".", "_")
    # The module gets its natural name where it can, so that its classes pickle.
    while (known := _file_of(name)) not in (None, file):
        name += "_"
    if known and name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise InvalidArgument(f"plugin {path} is not a Python file; its name must end in .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise import_failure(path, error) from error
    return module


def _file_of(name: str) -> str | None:
    """Return the file that `import name` would run, if there is such a module."""
    if name in sys.modules:
        return os.path.realpath(getattr(sys.modules[name], "__file__", None) or "/")
    spec = importlib.util.find_spec(name)
    return None if spec is None else os.path.realpath(spec.origin or "/")
