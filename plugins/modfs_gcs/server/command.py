"""The `modfs gcs-server` command."""

import contextlib
import signal
import time
from typing import Any

import click

__all__ = ["gcs_server"]


@click.command("gcs-server")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The port to listen on. The default, 0, takes a free one.",
)
@click.option(
    "--bucket", "buckets", metavar="NAME", multiple=True, help="A bucket to create. Repeatable."
)
@click.option("--latency", default=0.0, metavar="SECONDS", help="A delay for each request.")
@click.option(
    "--bandwidth", type=float, metavar="BYTES", help="Bytes a second for each connection."
)
@click.option(
    "--fault-rate", default=0.0, metavar="SHARE", help="The share of requests that suffer a fault."
)
@click.option("--seed", default=0, help="The seed of the random faults.")
@click.option("--stall", default=10.0, metavar="SECONDS", help="The longest that a stall lasts.")
@click.option("--log", is_flag=True, help="Print each request on stderr.")
def gcs_server(port: int, buckets: tuple[str, ...], log: bool, **network: Any) -> None:
    """Serve Google Cloud Storage locally, from memory.

    Prints the server's URL. Set STORAGE_EMULATOR_HOST to it to use gs:// offline.
    """
    from .server import Server

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        try:
            server = Server(buckets, port, on_request=_print if log else None, **network)
        except ValueError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:
            raise click.ClickException(f"cannot listen on port {port}: {error.strerror}") from error
        with server:
            click.echo(server.url)
            while True:
                # Short sleeps: a signal that lands on another thread would not end a long one.
                time.sleep(0.2)


def _print(record: object) -> None:
    click.echo(record, err=True)
