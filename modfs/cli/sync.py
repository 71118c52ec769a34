"""`modfs sync`."""

from __future__ import annotations

import click

from modfs import uri as uris
from modfs.cli.common import URI, Command, format_size, printable, progress_bar
from modfs.files.copying.sync import Sync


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
    moment, and after an interruption, running this again finishes the job.

    \b
    Examples:
      modfs sync ./run gs://bucket/run
      modfs sync --delete --dry-run gs://bucket/run ./run
    """
    if allow_empty and not delete:
        raise click.UsageError("--allow-empty needs --delete.", click.get_current_context())
    with progress_bar("Comparing" if dry_run else "Syncing") as progress:
        syncer = Sync(delete, allow_empty, dry_run, quick, progress)
        syncer.run(src, dst)
    if dry_run:
        for verb, names in ("copy", sorted(syncer.copied)), ("delete", syncer.deleted):
            for name in names:
                click.echo(printable(f"would {verb} {uris.join(dst, name)}"))
    copied, deleted = ("to copy", "to delete") if dry_run else ("copied", "deleted")
    size = format_size(sum(syncer.copied.values()))
    click.echo(
        f"{printable(dst)}: {len(syncer.copied):,} {copied} ({size}),"
        f" {len(syncer.unchanged):,} unchanged, {len(syncer.deleted):,} {deleted}"
    )
