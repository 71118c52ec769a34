"""`modfs sync`."""

from __future__ import annotations

import click

import modfs
from modfs import uri as uris
from modfs.cli.common import URI, Command, format_size, printable, progress_bar


@click.command(cls=Command)
@click.argument("src", type=URI)
@click.argument("dst", type=URI)
@click.option("--delete", is_flag=True, help="At the end, delete what SRC lacks.")
@click.option("--allow-empty", is_flag=True, help="Let --delete act on a SRC without files.")
@click.option("--dry-run", "-n", is_flag=True, help="List the changes, and make none.")
@click.option("--quick", is_flag=True, help="Trust a copy that has the right size and is newer.")
def sync(src: str, dst: str, delete: bool, allow_empty: bool, dry_run: bool, quick: bool) -> None:
    """Make the directory DST hold what the directory SRC does, copying only what differs.

    A file is skipped only on equal checksums or equal bytes. A checkpoint in DST loads at every
    moment, and a damaged one in SRC is refused. After an interruption, run this again.

    \b
    Examples:
      modfs sync ./run gs://bucket/run
      modfs sync --delete --dry-run gs://bucket/run ./run
    """
    if allow_empty and not delete:
        raise click.UsageError("--allow-empty needs --delete.", click.get_current_context())
    with progress_bar("Comparing" if dry_run else "Syncing") as progress:
        result = modfs.sync(
            src,
            dst,
            delete=delete,
            allow_empty=allow_empty,
            dry_run=dry_run,
            quick=quick,
            progress=progress,
        )
    if dry_run:
        for verb, names in ("copy", result.copied), ("delete", result.deleted):
            for name in names:
                click.echo(printable(f"would {verb} {uris.join(dst, name)}"))
    copied, deleted = ("to copy", "to delete") if dry_run else ("copied", "deleted")
    size = format_size(result.copied_bytes)
    click.echo(
        f"{printable(dst)}: {len(result.copied):,} {copied} ({size}),"
        f" {len(result.unchanged):,} unchanged, {len(result.deleted):,} {deleted}"
    )
