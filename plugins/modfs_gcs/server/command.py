"""The `modfs gcs-server` command."""

import contextlib
import signal
import time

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
def gcs_server(port: int, buckets: tuple[str, ...]) -> None:
    """Serve Google Cloud Storage locally, from memory.

    Prints the server's URL. Set STORAGE_EMULATOR_HOST to it to use gs:// offline.
    """
    from .server import Server

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        try:
            server = Server(buckets, port)
        except ValueError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:
            raise click.ClickException(f"cannot listen on port {port}: {error.strerror}") from error
        with server:
            click.echo(server.url)
            while True:
                # Short sleeps: a signal that lands on another thread would not end a long one.
                time.sleep(0.2)
