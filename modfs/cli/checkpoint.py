"""`modfs checkpoint`. Each command imports the library itself, so that `--help` loads no NumPy."""

from __future__ import annotations

import click

from modfs.cli.common import URI, Command, format_size, printable, progress_bar


@click.group()
def checkpoint() -> None:
    """Convert, inspect and verify checkpoints."""


@checkpoint.command(cls=Command)
@click.argument("src", type=URI)
@click.argument("dst", type=URI)
def convert(src: str, dst: str) -> None:
    """Save SRC as a checkpoint in the directory DST.

    SRC is a checkpoint, a .safetensors file or a Hugging Face directory. It need not fit in
    memory. A modfs checkpoint that is in DST already is replaced atomically.
    """
    import modfs.checkpoint

    with progress_bar("Converting") as progress:
        modfs.checkpoint.convert(src, dst, progress=progress)
    summary = modfs.checkpoint.inspect(dst, verify=False)
    click.echo(f"{printable(dst)}: saved {_amount(len(summary.tensors), summary.nbytes)}")


@checkpoint.command(cls=Command)
@click.argument("uri", type=URI)
def inspect(uri: str) -> None:
    """List the tensors of a checkpoint without reading them."""
    import modfs.checkpoint

    summary = modfs.checkpoint.inspect(uri)
    rows = [
        (
            printable(tensor.name),
            tensor.dtype,
            str(list(tensor.shape)),
            format_size(tensor.nbytes),
            f"  tied: {printable(', '.join(tensor.tied))}" if tensor.tied else "",
        )
        for tensor in summary.tensors.values()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"{name:{widths[0]}}  {dtype:{widths[1]}}  {shape:{widths[2]}}  {size:>{widths[3]}}{tied}"
        for name, dtype, shape, size, tied in rows
    ]
    amount = _amount(len(rows), summary.nbytes)
    lines.append(f"{amount}, in {_count(len(summary.shards), 'shard')}; format: {summary.format}")
    click.echo("\n".join(lines))


@checkpoint.command(cls=Command)
@click.argument("uri", type=URI)
def verify(uri: str) -> None:
    """Read every byte of a checkpoint, and fail if any is damaged."""
    import modfs.checkpoint

    with progress_bar("Verifying") as progress:
        result = modfs.checkpoint.verify(uri, progress=progress)
    verdict = f"complete; not checked: {result.unchecked}" if result.unchecked else "intact"
    click.echo(f"{printable(uri)}: {_amount(result.tensors, result.nbytes)}, {verdict}")


def _amount(tensors: int, nbytes: int) -> str:
    return f"{_count(tensors, 'tensor')}, {format_size(nbytes)}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
