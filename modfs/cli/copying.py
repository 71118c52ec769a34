"""`cp` and `mv`."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import click

import modfs
from modfs import uri as uris
from modfs.abi import Capability, FileStat
from modfs.cli.common import URI, Command, progress_bar
from modfs.cli.operands import (
    Failures,
    Operand,
    expand,
    is_root,
    last_name,
    no_glob_option,
    outermost,
)
from modfs.cli.piping import STANDARD_STREAM, receive_from_stdin, send_to_stdout
from modfs.errors import FailedPrecondition, InvalidArgument, IsADirectory, NotADirectory, NotFound
from modfs.files.copying.checkpoints import parts_among
from modfs.files.copying.one import is_same
from modfs.files.copying.order import COMMITTING, COPY_ORDER, Role, role_of
from modfs.files.copying.trees import copy_some, move_some
from modfs.files.location import Location, locate
from modfs.files.progress import Progress
from modfs.threads import map_in_threads

_sources_argument = click.argument("words", metavar="SRC...", nargs=-1, required=True, type=URI)
_exact_option = click.option(
    "-T", "--no-target-directory", "exact", is_flag=True, help="DST is the new name itself."
)


class _Verb(NamedTuple):
    description: str
    file: Callable[..., None]
    tree: Callable[..., None]
    some: Callable[[Location, set[str], Location, Progress], None]


class _Transfer(NamedTuple):
    source: Location
    stat: FileStat
    target: Location


@click.command(cls=Command)
@_sources_argument
@click.argument("dst", type=URI)
@click.option("-r", "-R", "--recursive", is_flag=True, help="Copy directories too.")
@_exact_option
@no_glob_option
def cp(words: tuple[str, ...], dst: str, recursive: bool, exact: bool, no_glob: bool) -> None:
    """Copy files, between any two schemes.

    Sources go into DST if it is a directory. A lone - is standard input or output.

    \b
    Examples:
      modfs cp -r ./run gs://bucket/runs/
      modfs cp 'gs://bucket/logs/*.txt' .
      tar c data | modfs cp - gs://bucket/data.tar
    """
    if dst == STANDARD_STREAM:
        send_to_stdout(words, no_glob)
        return
    if STANDARD_STREAM in words:
        if len(words) > 1 or dst.endswith("/") or modfs.is_dir(dst):
            raise InvalidArgument("standard input must be the only source, and go to a file", dst)
        receive_from_stdin(dst)
        return

    def check(source: Location) -> None:
        if not recursive:
            raise IsADirectory("is a directory; -r copies those", source.uri)

    failures = Failures()
    operands = expand(words, no_glob, failures)
    operands = outermost(operands) if recursive else operands
    transfers = _assign_targets(operands, len(words), locate(dst), exact, check, failures)
    verb = _Verb("Copying", modfs.copy, modfs.copytree, copy_some)
    _run(verb, transfers, _are_several(operands, len(words)), failures)


@click.command(cls=Command)
@_sources_argument
@click.argument("dst", type=URI)
@_exact_option
@no_glob_option
def mv(words: tuple[str, ...], dst: str, exact: bool, no_glob: bool) -> None:
    """Move files and directories, between any two schemes.

    Sources go into DST if it is a directory. A source is deleted only once its copy is durable.

    \b
    Examples:
      modfs mv gs://bucket/draft gs://bucket/final
      modfs mv a.txt b.txt gs://bucket/notes/
    """
    if STANDARD_STREAM in (*words, dst):
        raise click.UsageError("Only cp and cat take '-'; write ./- for a file of that name.")

    def check(source: Location) -> None:
        if last_name(source.uri) in (".", "..") or is_root(source):
            raise InvalidArgument("a root, '.' or '..' cannot be moved", source.uri)

    failures = Failures()
    operands = outermost(expand(words, no_glob, failures))
    transfers = _assign_targets(operands, len(words), locate(dst), exact, check, failures)
    verb = _Verb("Moving", modfs.move, modfs.move, move_some)
    _run(verb, transfers, _are_several(operands, len(words)), failures)


def _are_several(operands: list[Operand], words: int) -> bool:
    return words > 1 or any(operand.searched is not None for operand in operands)


def _assign_targets(
    operands: list[Operand],
    words: int,
    destination: Location,
    exact: bool,
    check_directory: Callable[[Location], None],
    failures: Failures,
) -> list[_Transfer]:
    """Decide where each source goes, and leave out those that cannot go there."""
    if exact and max(words, len(operands)) > 1:
        raise click.UsageError("-T takes exactly one source.")
    sources: list[tuple[Location, FileStat]] = []

    def look(operand: Operand) -> FileStat | None:
        with failures.reported():
            stat = operand.stat()
            if stat.is_dir:
                check_directory(operand.location)
            return stat
        return None

    threads = max((operand.location.fs.concurrency for operand in operands), default=1)
    for operand, stat in zip(operands, map_in_threads(look, operands, threads), strict=True):
        if stat:
            sources.append((operand.location, stat))
    if not sources:
        return []
    several = _are_several(operands, words)
    into = not exact and _is_directory(destination, several, sources[0][1].is_dir)

    by_target: dict[str, list[_Transfer]] = defaultdict(list)
    for source, stat in sources:
        with failures.reported():
            name = last_name(source.uri)
            if not into:
                target = destination
            elif name in (".", "..") and len(sources) > 1:
                raise InvalidArgument("'.' or '..' must be the only source", source.uri)
            else:
                bucket = uris.split(source.uri)[0].partition("://")[2]
                name = name or bucket
                target = destination.child(name) if uris.is_name(name) else destination
            by_target[target.path].append(_Transfer(source, stat, target))
    return [one for rivals in by_target.values() for one in _uncontested(rivals, failures)]


def _is_directory(destination: Location, several: bool, source_is_dir: bool) -> bool:
    """Whether sources go into `destination`, rather than take its name."""
    stat = destination.stat_if_any()
    if stat and stat.is_dir:
        return True
    if not (several or destination.uri.endswith("/")):
        return False
    if stat:
        raise NotADirectory("not a directory", destination.uri)
    if destination.has(Capability.IMPLICIT_DIRECTORIES):
        return True
    if source_is_dir and not several:
        return False
    raise NotFound("no such directory", destination.uri)


def _uncontested(rivals: list[_Transfer], failures: Failures) -> list[_Transfer]:
    """Return the one transfer to a target, or none if it is contested or is its own source."""
    source, stat, target = rivals[0]
    with failures.reported():
        for other in rivals[1:]:
            if not is_same(source, stat, other.source):
                message = f"both {source.uri} and {other.source.uri} would land here; neither does"
                raise InvalidArgument(message, target.uri)
        if is_same(source, stat, target):
            raise InvalidArgument(f"is the same file as {target.uri}", source.uri)
        return rivals[:1]
    return []


def _bundle(transfers: list[_Transfer]) -> tuple[list[_Transfer], list[list[_Transfer]]]:
    """Set apart the parts of each checkpoint or run. They travel together, as in a tree."""
    siblings: dict[tuple[tuple[str, str], str], dict[str, _Transfer]] = defaultdict(dict)
    singles: list[_Transfer] = []
    for transfer in transfers:
        source = transfer.source
        if last_name(source.uri) == transfer.target.name:
            siblings[source.mount.key, source.parent.path][source.name] = transfer
        else:
            singles.append(transfer)
    bundles = []
    for group in siblings.values():
        directory = next(iter(group.values())).source.parent
        if parts := parts_among(directory, {name: each.stat for name, each in group.items()}):
            bundles.append([group.pop(name) for name in sorted(parts)])
        singles += group.values()
    return singles, bundles


class _TotalProgress:
    """Adds up the progress of several calls, of which only some know their sizes beforehand."""

    def __init__(self, report: Progress, total: int) -> None:
        self._report, self._done, self._total = report, 0, total
        self._lock = threading.Lock()

    def part(self, size: int) -> Progress:
        """Return the callback for one call, of which `size` bytes are in the total already."""
        seen = 0, size

        def progress(done: int, total: int) -> None:
            nonlocal seen
            with self._lock:
                self._done += done - seen[0]
                self._total += total - seen[1]
                seen = done, total
                self._report(self._done, self._total)

        return progress


def _run(verb: _Verb, transfers: list[_Transfer], several: bool, failures: Failures) -> None:
    # A file that is named alone goes unchecked, which is how a damaged checkpoint is salvaged.
    singles, bundles = _bundle(transfers) if several else (transfers, [])
    files = [transfer for transfer in singles if not transfer.stat.is_dir]
    trees = [transfer for transfer in singles if transfer.stat.is_dir]
    threads = max((end.fs.concurrency for f in files for end in (f.source, f.target)), default=1)
    left_out: list[_Transfer] = []

    def fit(batch: list[_Transfer], has_failed: bool) -> list[_Transfer]:
        """Return those that may go. After a failure, no file that commits others may."""
        going: list[_Transfer] = []
        for each in batch:
            commits = not each.stat.is_dir and role_of(each.target.name) in COMMITTING
            (left_out if commits and has_failed else going).append(each)
        return going

    def run(transfer: _Transfer) -> None:
        source, stat, target = transfer
        call, size = (verb.tree, 0) if stat.is_dir else (verb.file, stat.size)
        with failures.reported():
            call(source.address, target.address, progress=progress.part(size))

    with progress_bar(verb.description) as report:
        progress = _TotalProgress(report, sum(file.stat.size for file in files))
        for role in COPY_ORDER:
            batch = [file for file in files if role_of(file.target.name) is role]
            map_in_threads(run, fit(batch, failures.any), threads)
            for tree in trees if role is Role.CONTENT else ():  # Each has threads of its own.
                run(tree)
        for bundle in [fit(bundle, failures.any) for bundle in bundles]:
            if bundle:
                source, _, target = bundle[0]
                names = {each.source.name for each in bundle}
                with failures.reported():
                    verb.some(source.parent, names, target.parent, progress.part(0))
    for file in left_out:
        message = "left out, since an index without all its files would break a checkpoint"
        failures.report(FailedPrecondition(message, file.source.uri))
    failures.exit()
