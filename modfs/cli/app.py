"""The top of the command line: finding commands, and turning failures into one line."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
import warnings
from typing import NoReturn

import click

import modfs
from modfs.cli.common import complain, printable
from modfs.registry.loader import Loader

_installed = Loader("modfs.commands", "the command {}")
_BUILT_IN = {
    "cat": "modfs.cli.looking",
    "checkpoint": "modfs.cli.checkpoint",
    "completion": "modfs.cli.completion",
    "cp": "modfs.cli.copying",
    "du": "modfs.cli.looking",
    "ls": "modfs.cli.looking",
    "mkdir": "modfs.cli.changing",
    "mv": "modfs.cli.copying",
    "new-plugin": "modfs.cli.authoring",
    "plugins": "modfs.cli.authoring",
    "rm": "modfs.cli.changing",
    "stat": "modfs.cli.looking",
    "sync": "modfs.cli.sync",
}


class _LazyGroup(click.Group):
    """Imports only the command that is run."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # Click would make this status 1, like a real failure.
            _leave_quietly()

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_BUILT_IN, *_installed.names()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None = None
        if cmd_name in _BUILT_IN:
            module = importlib.import_module(_BUILT_IN[cmd_name])
            command = getattr(module, cmd_name.replace("-", "_"))
        else:
            try:
                if plugin := _installed.find(cmd_name):
                    command = plugin.offers[cmd_name]
            except modfs.Error as error:
                command = _broken(cmd_name, error)
        return command


def _broken(name: str, error: modfs.Error) -> click.Command:
    """Stand in for a command that failed to import, so that `--help` still lists the others."""

    def fail() -> None:
        raise error

    settings = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, settings, fail, help="(Failed to load; run it to see why.)")


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(modfs.__version__, message="modfs %(version)s")
def cli() -> None:
    """Work with files and checkpoints, on disk or in a bucket.

    \b
    Examples:
      modfs ls -l gs://bucket/run
      modfs cp -r ./run gs://bucket/runs/
      modfs checkpoint convert ./gpt2 gs://bucket/gpt2
      modfs checkpoint verify gs://bucket/gpt2
    """


def main() -> NoReturn:
    """Run the command line that `sys.argv` holds, and exit.

    Raises:
        SystemExit: Always. The status is 0 for success, 1 for a failure, 2 for wrong usage, and 128
            plus the number of a signal that stopped the command.
    """
    warnings.formatwarning = lambda message, *_: f"modfs: warning: {printable(str(message))}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names that the locale lacks.
    try:
        status = cli.main(prog_name="modfs", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        hint = f" See '{error.ctx.command_path} --help'." if error.ctx else ""
        _fail(error.format_message().replace("\n\t", " ") + hint, error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:
        _leave_quietly()
    except modfs.Error as error:
        _fail(str(error), 1)
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        _fail(str(modfs.errors.from_os_error(error, error.filename) if error.errno else error), 1)
    sys.exit(status if isinstance(status, int) else 0)


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Exiting flushes again.


def _leave_quietly() -> NoReturn:
    _discard_output()
    sys.exit(128 + signal.SIGPIPE)


def _fail(message: str, status: int) -> NoReturn:
    complain(message)
    sys.exit(status)
