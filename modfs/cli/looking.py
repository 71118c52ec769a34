"""The commands that change nothing: `ls`, `stat`, `du` and `cat`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import click

from modfs import uri as uris
from modfs.abi import Capability, Entry, FileStat
from modfs.cli.common import URI, Command, format_size, printable
from modfs.cli.operands import Failures, expand, no_glob_option
from modfs.cli.piping import send_to_stdout
from modfs.files.location import Location, locate

_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
_human_option = click.option(
    "-h", "--human-readable", "human", is_flag=True, help="Use kB, MB, GB."
)


@click.command(cls=Command)
@click.argument("words", metavar="[URI]...", nargs=-1, type=URI)
@click.option("-l", "long", is_flag=True, help="Show sizes, and times in UTC.")
@click.option("-R", "-r", "--recursive", is_flag=True, help="List everything below too.")
@click.option("-d", "--directory", is_flag=True, help="List directories, not what is in them.")
@_human_option
@_json_option
@no_glob_option
def ls(
    words: tuple[str, ...],
    long: bool,
    recursive: bool,
    directory: bool,
    human: bool,
    as_json: bool,
    no_glob: bool,
) -> None:
    """List files and directories.

    One directory is listed by name; several, or a pattern, by whole URI. Directories end in /.

    \b
    Examples:
      modfs ls -lh gs://bucket/run
      modfs ls --json 'gs://bucket/run/**/*.json'
    """
    failures = Failures()
    operands = expand(words or ["."], no_glob, failures)
    rows: dict[tuple[str, bool], Entry] = {}
    for operand in operands:
        with failures.reported():
            top, stat = operand.location, operand.stat()
            if directory or not stat.is_dir:
                rows[top.uri, stat.is_dir] = Entry(top.uri, stat.is_dir, stat=stat)
                continue
            prefix = uris.join(top.uri, "")
            shown = prefix if len(words) > 1 or operand.searched else ""
            for entry in _entries(top, recursive, long or as_json, failures):
                row = entry._replace(name=shown + entry.name) if shown else entry
                rows[prefix + entry.name, entry.is_dir] = row
    if as_json:
        _print_json(
            {"name": entry.name, **_describe(uri, entry.stat), "is_link": entry.is_link}
            for (uri, _), entry in rows.items()
        )
    else:
        _print(_long_lines(list(rows.values()), human) if long else map(_name, rows.values()))
    failures.exit()


@click.command(cls=Command)
@click.argument("words", metavar="URI...", nargs=-1, required=True, type=URI)
@_json_option
@no_glob_option
def stat(words: tuple[str, ...], as_json: bool, no_glob: bool) -> None:
    """Show the type, size, time and checksum of files.

    \b
    Example:
      modfs stat gs://bucket/run/config.json
    """
    failures = Failures()
    descriptions = []
    for operand in expand(words, no_glob, failures):
        with failures.reported():
            descriptions.append(_describe(operand.location.uri, operand.stat()))
    if as_json:
        _print_json(descriptions)
    else:
        for description in descriptions:
            fields = [
                key for key in ("type", "size", "mtime", "checksum") if description[key] is not None
            ]
            _print([description["uri"], *(f"  {key + ':':10}{description[key]}" for key in fields)])
    failures.exit()


@click.command(cls=Command)
@click.argument("words", metavar="[URI]...", nargs=-1, type=URI)
@click.option("-s", "--summarize", is_flag=True, help="Show no subdirectories.")
@click.option("-c", "--total", is_flag=True, help="End with the sum of all.")
@_human_option
@_json_option
@no_glob_option
def du(
    words: tuple[str, ...], summarize: bool, total: bool, human: bool, as_json: bool, no_glob: bool
) -> None:
    """Add up the bytes in each directory.

    \b
    Example:
      modfs du -sh 'gs://bucket/run/step-*'
    """
    failures = Failures()
    rows: list[tuple[str, int]] = []
    files: dict[str, int] = {}
    for operand in expand(words or ["."], no_glob, failures):
        with failures.reported():
            top, stat = operand.location, operand.stat()
            sizes = {"": 0 if stat.is_dir else stat.size}
            files[top.uri] = sizes[""]
            for entry in _entries(top, True, True, failures) if stat.is_dir else ():
                if entry.is_link or entry.stat is None:
                    continue
                if entry.is_dir:
                    sizes.setdefault(entry.name, 0)
                    continue
                files[uris.join(top.uri, entry.name)] = entry.stat.size
                name = entry.name
                while name:
                    name = name.rpartition("/")[0]
                    sizes[name] = sizes.get(name, 0) + entry.stat.size
            below = [] if summarize else sorted(filter(None, sizes))
            rows += [*((uris.join(top.uri, n), sizes[n]) for n in below), (top.uri, sizes[""])]
    if total:
        rows.append(("total", sum(files.values())))
    if as_json:
        _print_json({"uri": uri, "size": size} for uri, size in rows)
    else:
        for uri, size in rows:
            click.echo(f"{format_size(size) if human else size}\t{printable(uri)}")
    failures.exit()


@click.command(cls=Command)
@click.argument("words", metavar="URI...", nargs=-1, required=True, type=URI)
@no_glob_option
def cat(words: tuple[str, ...], no_glob: bool) -> None:
    """Write files to standard output.

    \b
    Example:
      modfs cat 'gs://bucket/logs/*.txt' | grep loss
    """
    send_to_stdout(words, no_glob)


def _entries(top: Location, recursive: bool, with_stats: bool, failures: Failures) -> list[Entry]:
    entries = list(_descend(top, failures)) if recursive else top.list_dir()
    entries.sort(key=lambda entry: entry.name.split("/"))
    for index, entry in enumerate(entries if with_stats else ()):
        if entry.stat is None:
            with failures.reported():
                entries[index] = entry._replace(stat=_stat_of(top, entry))
    return entries


def _stat_of(top: Location, entry: Entry) -> FileStat | None:
    if entry.is_dir and top.has(Capability.IMPLICIT_DIRECTORIES):
        return FileStat(0, 0, is_dir=True)  # Not worth a request each.
    return locate(uris.join(top.given, entry.name)).stat_if_any()


def _descend(top: Location, failures: Failures) -> Iterator[Entry]:
    if top.has(Capability.IMPLICIT_DIRECTORIES):
        yield from top.list_tree()
        return
    pending = [""]
    while pending:  # A directory at a time, so that one that is unreadable hides no other.
        prefix = pending.pop()
        with failures.reported():
            for entry in (top.child(prefix) if prefix else top).list_dir():
                yield entry._replace(name=prefix + entry.name)
                if entry.is_dir and not entry.is_link:
                    pending.append(f"{prefix}{entry.name}/")


def _name(entry: Entry) -> str:
    return uris.join(entry.name, "") if entry.is_dir else entry.name


def _long_lines(entries: list[Entry], human: bool) -> Iterator[str]:
    show = format_size if human else str
    sizes = [show(e.stat.size) if e.stat and not e.is_dir else "-" for e in entries]
    width = max(map(len, sizes), default=0)
    for size, entry in zip(sizes, entries, strict=True):
        yield f"{size:>{width}}  {_mtime(entry.stat) or '-':20}  {_name(entry)}"


def _mtime(stat: FileStat | None) -> str | None:
    if stat is None or not stat.mtime_ns:
        return None
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(stat.mtime_ns // 10**9))


def _describe(uri: str, stat: FileStat | None) -> dict[str, Any]:
    return {
        "uri": uri,
        "type": stat and ("directory" if stat.is_dir else "file"),
        "size": stat.size if stat and not stat.is_dir else None,
        "mtime": _mtime(stat),
        "mtime_ns": (stat and stat.mtime_ns) or None,
        "checksum": ":".join(stat.checksum) if stat and stat.checksum else None,
    }


def _print(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{printable(line)}\n" for line in lines)


def _print_json(descriptions: Iterable[dict[str, Any]]) -> None:
    import json

    click.echo(json.dumps(list(descriptions), indent=2))
